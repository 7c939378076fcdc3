"""A learner's settings as scikit-learn's parameters. Each is "auto" until it is given, and the recipe then decides."""

from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from typing import Any, ClassVar, NoReturn

from sklearn.base import BaseEstimator

from moecl_nb.errors import InputError, unknown
from moecl_nb.settings import Settings

Names = Sequence[str] | Mapping[Any, str] | None  # of integer labels
AUTO = "auto"
DEFAULTS = dict.fromkeys(Settings.model_fields, AUTO) | {"method": None, "profile": "laptop", "class_names": None}


class Parameters(BaseEstimator):
    methods: ClassVar[tuple[str, ...]]  # the recipes that this class runs
    recipe: ClassVar[str] = ""  # the one that it runs unless told; by default, the first
    class_names: Names
    _settings: Settings
    _given = ""  # what `_settings` was resolved from

    def __init__(self, method: str | None = None, profile: str = "laptop", **settings: Any) -> None:
        if misspelt := sorted(settings.keys() - DEFAULTS.keys()):
            raise unknown("setting", misspelt[0], DEFAULTS)
        self.__dict__.update(DEFAULTS, method=method, profile=profile, **settings)

    # scikit-learn, and an editor's completion, read the parameters from here.
    __init__.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)]
        + [
            Parameter(name, Parameter.POSITIONAL_OR_KEYWORD if i < 2 else Parameter.KEYWORD_ONLY, default=default)
            for i, (name, default) in enumerate(DEFAULTS.items())
        ]
    )

    @property
    def transform(self) -> NoReturn:
        """This setting is hidden as an attribute, or scikit-learn would take the model for a transformer."""
        raise AttributeError("A learner is not a transformer. Its setting is settings.transform.")

    @transform.setter
    def transform(self, value: str) -> None:
        self.__dict__["transform"] = value

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._get_param_names()}

    @property
    def settings(self) -> Settings:
        """The parameters as they now stand, checked, with the recipe's values in place of "auto"."""
        values = ((name, self.__dict__.get(name, DEFAULTS[name])) for name in Settings.model_fields)
        given: dict[str, Any] = {name: value for name, value in values if not (type(value) is str and value == AUTO)}
        if (key := repr(given)) != self._given:
            method, profile = given.pop("method", None) or self.recipe or self.methods[0], given.pop("profile", "")
            settings = Settings.resolve(method, profile, **given)
            if method not in self.methods:
                raise InputError(f"{type(self).__name__} runs {', '.join(self.methods)}, not {method}.")
            self._accept(settings)
            self._given, self._settings = key, settings
        return self._settings

    def _accept(self, settings: Settings) -> None:
        """Called before new settings take effect. It may refuse them."""
