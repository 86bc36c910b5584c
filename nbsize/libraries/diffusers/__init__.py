"""Hugging Face diffusers: building its models from configs, and their inputs."""
