"""What a spec's validation draws."""

from tunerd_proto.v1.spec_pb2 import ValidationSpec


def prompts_in(validation: ValidationSpec) -> list[str]:
    library = validation.prompt_library
    return [*validation.prompts, *(library[name] for name in sorted(library))]


def texts_in(validation: ValidationSpec) -> list[str]:
    """All that must be encoded to draw them."""
    return [*prompts_in(validation), validation.negative_prompt]
