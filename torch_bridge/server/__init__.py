"""An OpenAI-compatible endpoint in front of an engine."""
