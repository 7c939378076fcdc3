"""Labels as users give them: class names, or integers with or without names."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from moecl_nb.data.tasks import Label
from moecl_nb.errors import InputError
from moecl_nb.learning.parameters import Names

Value = str | int | float  # a bool is an int, and a float is whole
HOW_TO_NAME = "Give the names of integer labels as class_names=['cat', 'dog'] or class_names={3: 'cat', 5: 'dog'}."


def plain(labels: Any) -> list[Value]:
    """From a list, an array, a tensor or a column. A string alone is one label."""
    if isinstance(labels, str):
        return [labels]
    listed = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels) if hasattr(labels, "__array__") else labels
    if not isinstance(listed, Iterable) or getattr(listed, "ndim", 1) == 0:
        raise InputError(f"Labels must be a list, with one for each image, not {labels!r}.")
    values = []
    for label in listed:
        value = label.tolist() if hasattr(label, "tolist") else label
        value = value[0] if isinstance(value, list | tuple) and len(value) == 1 else value  # a column vector
        if not (isinstance(value, str | int) or (isinstance(value, float) and value.is_integer())):
            raise InputError(f"Unknown label type: {value!r}. Give class names, such as 'tabby cat', or integers.")
        values.append(value)
    return values


def classes_of(
    values: Iterable[Value], names: Names, known: Mapping[Value, Label], template: str | None, domain: str
) -> dict[Value, Label]:
    """The class of each distinct label. `known` holds the model's own. An integer with no name gets no prompt."""
    distinct = dict.fromkeys(values)
    if len({isinstance(value, str) for value in [*distinct, *known]}) > 1:
        raise InputError("A model's labels must be all class names or all integers, and these mix the two.")
    by_number: Mapping[Any, Any]
    by_number = names if isinstance(names, Mapping) else dict(enumerate(() if names is None else plain(names)))
    classes = {}
    for value in distinct:
        if isinstance(value, str) or value in by_number:
            classes[value] = Label.named(value if isinstance(value, str) else by_number[value], template, domain)
        elif value not in known and (by_number or any(label.prompt for label in known.values())):
            raise InputError(f"class_names has no name for the label {value}. {HOW_TO_NAME}")
        else:
            classes[value] = known.get(value) or Label(str(value), "", domain)
    numbered = {(v, own.identity) for v, own in [*known.items(), *classes.items()] if not isinstance(v, str)}
    if not len(numbered) == len({v for v, _ in numbered}) == len({identity for _, identity in numbered}):
        raise InputError(
            "Each integer label needs a name of its own, and the same one in every task. "
            "If each task counts its classes from 0, give the names themselves as labels."
        )
    return classes
