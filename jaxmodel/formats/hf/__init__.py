"""Hugging Face model folders. Each `model_type` is one `Family` of rules and names."""
