"""How examples are written into a prompt, and where an answer ends. A saved intervention carries this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from interv.errors import IntervError
from interv.tasks.example import Example

PLAIN = "Q: {input}\nA: {output}\n\n"
CHAT = "chat"
_FIELD = re.compile(r"\{(input|output|image)\}")


@dataclass(frozen=True, kw_only=True)
class PromptFormat:
    """`template` is "chat" (the model's own, one turn an example) or text with {input}, {output} and maybe {image}."""

    template: str = PLAIN
    image_size: int | None = None  # None: the encoder's own
    tiling: bool = False
    multiline: bool = False  # whether answers may contain a line break
    max_new_tokens: int = 32
    options: tuple[str, ...] = ()  # if any, the answer is the likeliest of these

    def __post_init__(self) -> None:
        if isinstance(self.options, str):
            raise IntervError(f'options is a list, such as ["yes", "no"]; got {self.options!r}.')
        object.__setattr__(self, "options", tuple(self.options))
        if self.max_new_tokens < 1 or (self.image_size is not None and self.image_size < 1):
            raise IntervError("max_new_tokens and image_size must be at least 1.")
        if self.template == CHAT:
            return
        fields = _FIELD.findall(self.template)
        if fields.count("output") != 1 or fields[-1] != "output" or len(fields) < 2 or fields.count("image") > 1:
            raise IntervError(
                f"The template {self.template!r} needs {{input}} (or one {{image}}) and then one {{output}}, as in "
                f'{PLAIN!r}. For the model\'s own chat format, use "chat".'
            )
        if not self.stop:
            raise IntervError(f"The template {self.template!r} does not show where an answer ends. End it with \\n.")

    @property
    def stop(self) -> str:
        """The text that ends an answer. In a chat there is none: that depends on the model."""
        if self.template == CHAT:
            return ""
        literals = _FIELD.split(self.template)
        separator = literals[-1] if literals[-1].strip(" ") else literals[-1] + literals[0]
        line, newline, _ = separator.partition("\n")
        return (separator if self.multiline else line + newline).strip(" ")

    def suited_to(self, examples: Sequence[Example]) -> "PromptFormat":
        """This format, checked to be able to express the examples' answers."""
        suited = replace(self, multiline=any("\n" in example.output for example in examples))
        for example in examples:
            if suited.stop and suited.stop in example.output:
                raise IntervError(
                    f"{example.where}: the output contains {suited.stop!r}, which ends an answer in this template. "
                    "Use a template that ends with other text."
                )
        return suited

    def write(self, demos: Sequence[Example], query: Example, image_token: str) -> str:
        """A plain prompt. It ends before the answer, and spaces in front of the answer belong to the answer."""
        head = self.template.partition("{output}")[0].rstrip(" ")
        parts = [(self.template, demo) for demo in demos] + [(head, query)]
        return "".join(self._fill(template, example, image_token) for template, example in parts)

    def around_answer(self) -> tuple[str, str]:
        """What a plain template writes between the prompt and the answer, and after the answer."""
        head, _, tail = self.template.partition("{output}")
        return head[len(head.rstrip(" ")) :], tail if tail.strip(" ") else tail + self.stop

    def _fill(self, template: str, example: Example, image_token: str) -> str:
        if example.input and "{input}" not in template:
            raise IntervError(f"{example.where} has an input, but the template has no {{input}}. Add it.")
        image = image_token if example.image is not None else ""
        values = {"input": example.input, "output": example.output, "image": image}
        # One pass, so that a cell which says {output} stays as it is.
        return ("" if "{image}" in template else image) + _FIELD.sub(lambda match: values[match[1]], template)
