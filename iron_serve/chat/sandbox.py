"""Where a checkpoint's chat template runs: Jinja's sandbox, with what `transformers` offers a template."""

import json
from datetime import datetime
from functools import partial
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace


class Sandbox(ImmutableSandboxedEnvironment):
    """Asks each question of safety once. Asking at every use takes most of a long conversation's render."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes for HTML
        self.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
        self._safe: set[tuple[type, str]] = set()  # an attribute's name and its owner's type are all that decide

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if safe := super().is_safe_attribute(obj, attr, value):
            self._safe.add((type(obj), attr))
        return safe

    def getattr(self, obj: Any, attribute: str) -> Any:
        if (type(obj), attribute) in self._safe and (value := getattr(obj, attribute, None)) is not None:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType or function is Namespace or function is safe_range:
            kwargs.pop("_loop_vars", None)  # Jinja's, for functions that take the context
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
