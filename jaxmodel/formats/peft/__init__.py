"""LoRA adapters as PEFT stores them, under the names of a Hugging Face family."""
