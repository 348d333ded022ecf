"""A Griffe extension for the reference: it shows the `>>>` examples of docstrings as code."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.M
            )
