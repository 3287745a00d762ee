"""The recipe: what to read, how to tokenize it and how to publish it."""

from tokenmill.recipe.loading import load_recipe, validated
from tokenmill.recipe.model import Decontaminate, Recipe
from tokenmill.recipe.source import Condition, Hub, Join, Separator, Source
from tokenmill.recipe.tokenizer import TokenizerSettings, Training

__all__ = [
    "Condition",
    "Decontaminate",
    "Hub",
    "Join",
    "Recipe",
    "Separator",
    "Source",
    "TokenizerSettings",
    "Training",
    "load_recipe",
    "validated",
]
