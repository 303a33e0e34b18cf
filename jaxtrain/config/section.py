"""The base of every config section."""

from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainSerializer,
    ValidationInfo,
    field_validator,
    model_validator,
)

from jaxtrain.passwords import without_passwords

MayBeUrl = Annotated[str, PlainSerializer(without_passwords, when_used="json")]
"""Whatever is stored or shown of a config is dumped as JSON, and so has no password."""


class Section(BaseModel):
    """Immutable, strict about unknown keys, and described by its fields' docstrings."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        # A heading whose keys are all commented out reads as null.
        return {} if value is None else value

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_true_for_one(cls, value: Any, info: ValidationInfo) -> Any:
        # Python's True is 1, so `epochs: yes` would otherwise train for one epoch.
        if isinstance(value, bool):
            annotation = cls.model_fields[info.field_name or ""].annotation
            if any(isinstance(k, type) and issubclass(k, Section) for k in get_args(annotation)):
                return {} if value else None  # `early_stopping: true` takes its defaults.
            if get_origin(annotation) is Literal:
                return str(value).lower()  # The error that follows lists the choices.
            if not any(word in str(annotation) for word in ("bool", "False")):
                raise ValueError("true or false does not fit here; put it in quotes if it is text")
        return value
