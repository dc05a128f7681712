"""The parts of a message's content, as chat and Responses spell them."""

from typing import Annotated, Any, Self

from pydantic import AliasChoices, AliasPath, Field, model_validator

from iron_serve.chat.conversation import Part
from iron_serve.media.attachment import Attachment, Kind
from iron_serve.server.wire import Wire, only

TEXTS = ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")
FILES: dict[str, Kind] = {"image_url": "image", "input_image": "image", "input_audio": "audio", "audio_url": "audio"}


def _either(*paths: str) -> Any:
    return AliasChoices(*(AliasPath(*path.split(".")) for path in paths))


class ContentPart(Wire):
    not_offered = {"file_id": ()}

    type: Annotated[str, only(*TEXTS, *FILES)]
    text: str = Field("", validation_alias=_either("text", "refusal"))
    data: str = Field("", validation_alias=_either("image_url.url", "image_url", "input_audio.data", "audio_url.url"))
    detail: str | None = Field(None, validation_alias=_either("image_url.detail", "detail"))

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        return self.required("text", self.type in TEXTS)

    def neutral(self, place: str) -> Part:
        return (
            self.text if self.type in TEXTS else Attachment.from_text(FILES[self.type], self.data, place, self.detail)
        )
