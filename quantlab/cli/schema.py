"""`quantlab schema`."""


def schema_command() -> None:
    """Print the JSON Schema of recipes, for an editor."""
    from quantlab.runs.recipe.json_schema import schema_text

    print(schema_text(), end="")
