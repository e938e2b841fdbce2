"""A trained model in the forms that other programs take."""

from tercet.exporting.export import export

__all__ = ["export"]
