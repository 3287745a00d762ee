"""The recipe: what to read, how to tokenize it and how to publish it."""

from tokenmill.recipe.loading import load_recipe, validated
from tokenmill.recipe.model import Recipe
from tokenmill.recipe.tokenizer import TokenizerSettings, Training

__all__ = ["Recipe", "TokenizerSettings", "Training", "load_recipe", "validated"]
