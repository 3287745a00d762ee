"""Describes a version to a person: its warnings, its summary and its report."""
