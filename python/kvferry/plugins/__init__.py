"""What the engines' own plug-in loaders load. Each does nothing until the user selects it."""

__all__: list[str] = []
