"""Examples as token ids: always those that the processor gives for the whole prompt."""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from interv.errors import IntervError
from interv.hooks.layouts import ImageOptions, find_layouts
from interv.tasks.example import Example
from interv.tasks.format import CHAT, PLAIN, PromptFormat
from interv.tasks.images import content_key, open_image

_AT_ONCE = 64  # prompts per tokenizer call: its results take far more memory than the ids
_PROBE = Example("TheQuestion", "TheAnswer")  # shows what a chat template writes around them


@dataclass(frozen=True, eq=False)
class Picture:
    key: str  # names the content
    example: Example
    tokens: int  # placeholders that its features fill


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: np.ndarray
    pictures: tuple[Picture, ...]
    query: Example

    def shared_ending(self, other: "Prompt") -> int:
        """How many tokens the two prompts end with in common."""
        length = min(len(self.ids), len(other.ids))
        return int(np.append(self.ids[::-1][:length] != other.ids[::-1][:length], True).argmax())


def default_template(config: Any) -> str:
    return CHAT if find_layouts(config)[1] else PLAIN


class Prompter:
    """Writes and tokenises prompts for one model. It needs the model's config, not its weights."""

    def __init__(self, config: Any, processor: Any, format: PromptFormat) -> None:
        self.format = format
        self.tokenizer = getattr(processor, "tokenizer", processor)
        if not hasattr(self.tokenizer, "convert_tokens_to_ids"):
            raise IntervError(f"Expected the model's tokenizer or processor, not {type(processor).__name__}.")
        vision = find_layouts(config)[1]
        self.window: int = config.get_text_config().max_position_embeddings
        self.sees = vision is not None and hasattr(processor, "image_processor")
        self.image_token, self.image_token_id, self.image_options = "", None, ImageOptions()
        self.processor = processor
        if vision and self.sees:
            self.image_token, self.image_token_id = str(processor.image_token), config.image_token_id
            self.image_options = vision.image_options(config, format.image_size, format.tiling)
            self.processor = copy.copy(processor)  # the user's own keeps its settings
            self.processor.image_processor = copy.copy(processor.image_processor)
            vars(self.processor).update(self.image_options.processor)
            vars(self.processor.image_processor).update(self.image_options.image_processor)
        self._check_template()
        self._turns: dict[tuple[str, str], tuple[np.ndarray, int]] = {}
        self._keys: dict[Any, tuple[str, Example]] = {}

    def text(self, demos: Sequence[Example], query: Example) -> str:
        """The prompt, with one placeholder for each image."""
        if self.format.template != CHAT:
            return self.format.write(demos, query, self.image_token)
        messages = [*self._messages(demos), self._messages([query])[0]]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    def prompts(self, demos: Sequence[Example], queries: Sequence[Example], *, room: int = 0) -> list[Prompt]:
        """One prompt a query. Raises unless each fits the context window with `room` tokens to spare."""
        prompts = []
        for prompt in self._written(demos, queries):
            self.check_length(prompt, room=room)
            prompts.append(prompt)
        return prompts

    def within(self, demos: Sequence[Example], query: Example, *, tokens: int, room: int) -> tuple[Prompt, int]:
        """A prompt of at most `tokens`, with as many of the last demonstrations as fit, and how many those are."""
        for start in range(len(demos) + 1):
            prompt = next(self._written(demos[start:], [query]))
            if len(prompt.ids) <= min(tokens, self.window - room):
                break
        self.check_length(prompt, room=room)
        if len(prompt.ids) > tokens:
            raise IntervError(f"{query.where} takes {len(prompt.ids)} tokens alone. Raise the budget of {tokens}.")
        return prompt, len(demos) - start

    def _written(self, demos: Sequence[Example], queries: Sequence[Example]) -> Iterator[Prompt]:
        self.check([*demos, *queries])
        for start in range(0, len(queries), _AT_ONCE):
            chunk = queries[start : start + _AT_ONCE]
            texts = [self.text(demos, query) for query in chunk]
            pieces = [text.split(self.image_token) if self.sees else [text] for text in texts]
            openings = self._tokenize([piece[0] for piece in pieces])
            for query, (opening, *rest), ids in zip(chunk, pieces, openings, strict=True):
                shown = [example for example in (*demos, query) if example.image is not None]
                turns = [self._turn(example, text) for example, text in zip(shown, rest, strict=True)]
                parts = [np.array(self._lead(opening) + ids, dtype=np.int32), *(ids for ids, _ in turns)]
                yield Prompt(np.concatenate(parts), tuple(picture for _, picture in turns), query)

    def offsets(self, demos: Sequence[Example], query: Example) -> np.ndarray:
        """[token, 2]: each token's span of characters in `text`. All that an image becomes has its placeholder's."""

        def spans(text: str) -> list[tuple[int, int]]:
            return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]

        text = self.text(demos, query)
        opening, *rest = text.split(self.image_token) if self.sees else [text]
        found, done = [(0, 0)] * len(self._lead(opening)) + spans(opening), len(opening)
        for example, after in zip((each for each in (*demos, query) if each.image is not None), rest, strict=True):
            placeholder, *others = ((done + start, done + end) for start, end in spans(self.image_token + after))
            found += [placeholder] * (len(self._turn(example, after)[0]) - len(others)) + others
            done += len(self.image_token + after)
        return np.array(found)

    def answer_ids(self, query: Example, answer: str, *, ended: bool = False) -> list[int]:
        """The answer's tokens as they follow the prompt, and with `ended` the first token after it too.

        If the tokenizer would merge the answer into the prompt's last token, the answer is tokenised alone.
        """
        if not answer:
            raise IntervError(f"{query.where} has no output to score. Give it one.")
        lead, tail = self._around_answer
        prompt = self.text([], query)
        if self.format.template != CHAT:
            tail += prompt  # GPT-2 reads a blank line as one token at the end of a text, and as two between examples
        before, joined, closed = self._tokenize([prompt, prompt + lead + answer, prompt + lead + answer + tail])
        ids = joined[len(before) :] if joined[: len(before)] == before else self._tokenize([lead + answer])[0]
        if not ids:
            raise IntervError(f"{query.where}: the answer {answer!r} has no tokens. Change or remove it.")
        if not ended:
            return ids
        return ids + (closed[len(joined) :] if closed[: len(joined)] == joined else self._tokenize([tail])[0])[:1]

    def pixels(self, rows: Sequence[Sequence[Picture]]) -> dict[str, Any]:
        """The processor's image tensors for rows of pictures."""
        if not any(rows):
            return {}
        images = [[self._image(picture.example) for picture in row] for row in rows if row]
        inputs = self.processor.image_processor(images, return_tensors="pt")
        return {name: value for name, value in inputs.items() if name not in ("rows", "cols")}

    @cached_property
    def stop(self) -> str:
        """The text that ends an answer. It is empty where one of `end_ids` does that."""
        return self._ending[0]

    @cached_property
    def end_ids(self) -> set[int]:
        """Tokens that end an answer: the end of text, and a template's end of turn."""
        return {*self._ending[1], self.tokenizer.eos_token_id} - {None}

    @cached_property
    def closing(self) -> str:
        """What a demonstration ends with, after its answer."""
        if self.format.template != CHAT:
            return self.format.template.partition("{output}")[2]
        return self.processor.apply_chat_template(self._messages([_PROBE]), tokenize=False).partition(_PROBE.output)[2]

    @cached_property
    def _ending(self) -> tuple[str, list[int]]:
        """What follows an answer: text, then perhaps a control token, which decoded text would not show."""
        ending = self.format.stop
        if self.format.template == CHAT:  # some chats only start the next turn, with "USER:"
            ending = "".join(self._around_answer[1].split()[:1])
        control = self._control_tokens.search(ending)
        if not control:
            return ending, []
        return ending[: control.start()].strip(" "), [self.tokenizer.convert_tokens_to_ids(control[0])]

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _lead(self, text: str) -> list[int]:
        """The special tokens that go in front, unless the template writes them itself."""
        bos = self.tokenizer.bos_token
        written = (bos and text.startswith(bos)) or (self.format.template == CHAT and self.processor is self.tokenizer)
        return [] if written else self._leading_specials

    @cached_property
    def _leading_specials(self) -> list[int]:
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        return probe["input_ids"][: probe["special_tokens_mask"].index(0)]

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        if self.format.template != CHAT:
            return self.format.around_answer()
        head, _, tail = self.text([_PROBE], _PROBE).partition(_PROBE.output)
        prompt = self.text([], _PROBE)
        return head.removeprefix(prompt) if head.startswith(prompt) else "", tail.partition(_PROBE.input)[0]

    def _check_template(self) -> None:
        if self.format.template != CHAT:
            if self.image_token and self.image_token in self.format.template:
                raise IntervError(f"The template contains {self.image_token}. Write {{image}} where the image goes.")
        elif not getattr(self.processor, "chat_template", None):
            raise IntervError(f"This model has no chat template. Give a plain one, such as {PLAIN!r}.")
        elif not all(part in self.text([_PROBE], _PROBE) for part in (_PROBE.input, _PROBE.output)):
            raise IntervError(
                "This chat template leaves the examples' text out. For a vision-language model pass its processor, "
                f"not its tokenizer; otherwise give a plain template, such as {PLAIN!r}."
            )

    def _messages(self, examples: Sequence[Example]) -> list[dict[str, Any]]:
        def content(text: str, image: bool = False) -> Any:
            parts = [{"type": "image"}] * image + [{"type": "text", "text": text}]
            return text if self.processor is self.tokenizer else parts

        return [
            message
            for example in examples
            for message in (
                {"role": "user", "content": content(example.input, example.image is not None)},
                {"role": "assistant", "content": content(example.output)},
            )
        ]

    def _turn(self, example: Example, text: str) -> tuple[np.ndarray, Picture]:
        """An image and the text up to the next one. No token spans a placeholder, so these join to the whole prompt."""
        handle = example.image_handle
        if handle not in self._keys:
            self._keys[handle] = content_key(example), example  # the example keeps its image's id in use
        key = self._keys[handle][0]
        if (key, text) not in self._turns:
            images = [[self._image(example)]]
            inputs = self.processor(text=[self.image_token + text], images=images, add_special_tokens=False)
            ids = np.array(inputs["input_ids"][0], dtype=np.int32)
            self._turns[key, text] = ids, int((ids == self.image_token_id).sum())
        ids, tokens = self._turns[key, text]
        return ids, Picture(key, example, tokens)

    def _image(self, example: Example) -> Image:
        image = open_image(example)
        if edge := self.image_options.shrink_to:
            image.thumbnail((edge, edge))
        return image

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        added = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        tokens = (added | {self.image_token}) - {"", self.tokenizer.unk_token} | {self.tokenizer.eos_token} - {None}
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def check(self, examples: Sequence[Example]) -> None:
        for example in examples:
            if example.image is not None and not self.sees:
                raise IntervError(
                    f"{example.where} has an image, but only text can be read. "
                    "Use a vision-language model, with its processor rather than its tokenizer."
                )
            if found := self._control_tokens.search("\n".join((example.input, example.output, *example.options))):
                raise IntervError(
                    f"{example.where} contains {found[0]}, which this model would read as a control token and not as "
                    "text. Remove it; images go in the image column."
                )

    def check_length(self, prompt: Prompt, *, room: int) -> None:
        if not len(prompt.ids):
            raise IntervError(f"{prompt.query.where} gives an empty prompt. Give it an input.")
        if len(prompt.ids) + room > self.window:
            raise IntervError(
                f"{prompt.query.where}: its prompt needs {len(prompt.ids) + room} tokens, past the "
                f"model's context window of {self.window}. Use fewer shots, shorter examples or a smaller image size."
            )
