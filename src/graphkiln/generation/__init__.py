"""Text from a language model, as its folder or repository was published."""

from graphkiln.generation.chat import Answer, Chat, Statistics, generate

__all__ = ["Answer", "Chat", "Statistics", "generate"]
