"""The documents' JSON Schemas. `make generated` writes them into the package."""

import ast
import inspect
import json
from functools import cache
from itertools import pairwise
from pathlib import Path

from pydantic.json_schema import GenerateJsonSchema

from checkpace._core.documents.base import Document, Record
from checkpace._core.documents.kinds import KINDS
from checkpace._core.options import options_of

FOLDER = Path(__file__).parents[2] / "src/checkpace/schemas"


@cache
def attribute_docstrings(model):
    """Pydantic's `use_attribute_docstrings` would parse the source in every user's process."""
    body = ast.parse(inspect.getsource(model)).body[0].body
    return {
        field.target.id: inspect.cleandoc(after.value.value)
        for field, after in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


class Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema):
        return False

    def model_schema(self, schema):
        made, model = super().model_schema(schema), schema["cls"]
        for name, option in options_of(model).items():
            made["properties"][name]["description"] = f"{option.flag}: {option.help}"
        for base in reversed(model.__mro__):
            if issubclass(base, Record):
                for name, text in attribute_docstrings(base).items():
                    made["properties"][name]["description"] = text
        if issubclass(model, Document):
            # Every file has these. Another key with a default may be newer than the file.
            made["required"] = [*Document.model_fields, *made["required"]]
            for name in Document.model_fields:
                del made["properties"][name]["default"]
        return made


def text(kind):
    schema = KINDS[kind].model_json_schema(schema_generator=Generator)
    del schema["title"]
    heading = {"$schema": Generator.schema_dialect, "title": f"checkpace {kind}"}
    definitions = {"$defs": schema.pop("$defs")}
    return json.dumps(heading | schema | definitions, indent=2) + "\n"


if __name__ == "__main__":
    for kind in KINDS:
        (FOLDER / f"{kind}.json").write_text(text(kind))
