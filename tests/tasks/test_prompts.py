from functools import cache

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

import interv as iv
from interv.tasks.format import PLAIN
from interv.tasks.prompts import Prompter
from tests import zoo

built = cache(zoo.build)
NO_END_TOKEN = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)


def prompter(family="llama", processor=None, **format):
    model, own = built(family)
    return Prompter(model.config, processor or own, iv.PromptFormat(**format))


def with_chat(template):
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def whole_text(template, demos, query):
    if template == "chat":
        turn = "User:{0} {1}<end_of_utterance>\nAssistant:", " {2}<end_of_utterance>\n"
    else:
        turn = "{0}Q: {1}\nA:", " {2}\n\n"
    rows = [("<image>" * (e.image is not None), e.input, e.output) for e in (*demos, query)]
    return "".join("".join(turn).format(*row) for row in rows[:-1]) + turn[0].format(*rows[-1])


@pytest.mark.parametrize("template", [PLAIN, "chat"])
def test_text_ids_are_those_of_the_whole_prompt(template):
    task, tokenizer = zoo.task("llama", 75), built("llama")[1]
    demos = [*task[:2], iv.Example("{output}", "{input}")]
    for prompt, query in zip(prompter(template=template).prompts(demos, task[3:]), task[3:], strict=True):
        text = whole_text(template, demos, query)
        assert prompt.ids.tolist() == tokenizer(text, add_special_tokens=template != "chat").input_ids


def test_a_start_token_in_the_template_is_not_doubled():
    (prompt,) = prompter(template="<s>{input}={output}\n").prompts([], [iv.Example("a")])
    assert prompt.ids.tolist().count(1) == 1


def set_up_by_hand(family, size, tiling, images):
    processor = zoo.build(family)[1]
    if family == "llava_next":
        images = [image.copy() for image in images]
        for image in images if size or not tiling else ():
            image.thumbnail((size or 32,) * 2)
        return processor, images
    options = {"do_image_splitting": tiling}
    if size and family == "idefics3":
        processor.image_seq_len = 1
        options |= {"max_image_size": {"longest_edge": size}, "do_resize": tiling}
    elif size:
        options["size"] = {"shortest_edge": 6, "longest_edge": size}
    processor.image_processor = type(processor.image_processor)(**processor.image_processor.to_dict() | options)
    return processor, images


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.parametrize("tiling", [False, True])
@pytest.mark.parametrize("template", [PLAIN, "chat"])
@pytest.mark.parametrize("family", zoo.VISION)
def test_image_ids_and_pixels_are_those_of_the_whole_prompt(family, template, tiling, size):
    if family == "llava" and (tiling or size):
        with pytest.raises(iv.IntervError, match="32 pixels alone"):
            prompter(family, template=template, tiling=tiling, image_size=size)
        return
    task = zoo.task(family, 5)
    demos, queries = [task[0], iv.Example("no picture", "red"), task[1]], [task[2], task[0], iv.Example("nor here")]
    writer = prompter(family, template=template, tiling=tiling, image_size=size)
    for prompt, query in zip(writer.prompts(demos, queries), queries, strict=True):
        shown = [example.image for example in (*demos, query) if example.image]
        processor, images = set_up_by_hand(family, size, tiling, shown)
        expected = processor(text=[whole_text(template, demos, query)], images=[images], return_tensors="pt")
        assert prompt.ids.tolist() == expected.input_ids[0].tolist()
        assert sum(picture.tokens for picture in prompt.pictures) == (expected.input_ids == 3).sum()
        assert torch.equal(writer.pixels([prompt.pictures])["pixel_values"], expected.pixel_values)


@pytest.mark.parametrize("family", zoo.VISION)
def test_the_users_processor_and_images_are_left_alone(family):
    processor, task = zoo.build(family)[1], zoo.task(family, 2)

    def state():
        return processor.to_dict(), processor.image_processor.to_dict(), [example.image.size for example in task]

    before = state()
    prompter(family, processor, image_size=32 if family == "llava" else 16).prompts(task[:1], task[1:])
    assert state() == before


@pytest.mark.parametrize(("template", "end"), [(PLAIN, "\n"), ("chat", "<end_of_utterance>")])
@pytest.mark.parametrize("family", ["llama", "idefics3"])
def test_an_answer_has_the_tokens_that_it_has_in_a_demonstration(family, template, end):
    writer, query = prompter(family, template=template), iv.Example("hot", "greenish")
    start = len(writer.prompts([], [query])[0].ids)
    whole = writer.prompts([query], [query])[0].ids.tolist()
    ids, ended = (writer.answer_ids(query, query.output, ended=flag) for flag in (False, True))
    assert writer.decode(ids) == " greenish"
    assert ended == whole[start : start + len(ids) + 1] and ended[:-1] == ids
    assert writer.tokenizer.decode(ended[-1:]) == end


def test_an_answer_that_would_merge_into_the_prompt_is_tokenised_alone():
    core = Tokenizer(models.BPE({"x": 0, "y": 1, "xy": 2, "a": 3, ";": 4}, [("x", "y")]))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    writer = prompter(processor=tf.PreTrainedTokenizerFast(tokenizer_object=core), template="{input}{output};")
    assert writer.prompts([], [iv.Example("ax", "y")])[0].ids.tolist() == [3, 0]
    assert writer.answer_ids(iv.Example("ax"), "y", ended=True) == [1, 4]
    for answer, message in [("?", "has no tokens"), ("", "no output")]:
        with pytest.raises(iv.IntervError, match=message):
            writer.answer_ids(iv.Example("ax"), answer)


@pytest.mark.parametrize(
    ("format", "stop", "ends"),
    [
        ({}, "\n", {2}),
        ({"multiline": True}, "\n\n", {2}),
        ({"template": "{input} -> {output}; "}, ";", {2}),
        ({"template": "Q: {input} A: {output} "}, "Q:", {2}),
        ({"template": "{input}: {output}<end_of_utterance>\n"}, "", {2, 5}),
        ({"template": "{input}: {output}.</s>"}, ".", {2}),
        ({"template": "chat"}, "", {2, 5}),
        ({"template": "chat", "processor": with_chat(NO_END_TOKEN)}, "USER:", {2}),
    ],
)
def test_every_template_shows_where_an_answer_ends(format, stop, ends):
    writer = prompter(**format)
    assert (writer.stop, writer.end_ids) == (stop, ends)


def test_a_format_must_be_able_to_express_the_answers():
    assert iv.PromptFormat().suited_to([iv.Example("a", "b\nc")]).multiline
    with pytest.raises(iv.IntervError, match="ends an answer"):
        iv.PromptFormat(template="{input}={output}.").suited_to([iv.Example("pi", "3.14")])


def test_the_window_is_filled_but_never_passed():
    writer, query = prompter(), iv.Example("hot" + " up" * 1000, source="row 9")
    spare = zoo.WINDOW - len(writer.prompts([], [query])[0].ids)
    assert len(writer.prompts([], [query], room=spare)) == 1
    with pytest.raises(iv.IntervError, match=r"row 9: .* 1025 tokens, past .* 1024"):
        writer.prompts([], [query], room=spare + 1)


def test_image_tokens_count_against_the_window():
    task = zoo.task("llava_next", 2)
    with pytest.raises(iv.IntervError, match="context window"):
        prompter("llava_next", tiling=True).prompts([task[0]] * 15, task[1:])


PARTS_ONLY = "{% for m in messages %}{% for part in m.content %}{{ part['text'] }}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("family", "format", "query", "message"),
    [
        ("llama", {"template": "{input}\n"}, "a", "needs {input}"),
        ("llama", {"template": "{output} {input}\n"}, "a", "needs {input}"),
        ("llama", {"template": "{input} {output}"}, "a", "where an answer ends"),
        ("llama", {"template": "{image}: {output}\n"}, "a", "no {input}"),
        ("llama", {"options": "yes,no"}, "a", "options is a list"),
        ("llama", {"max_new_tokens": 0}, "a", "at least 1"),
        ("llama", {"template": "chat", "processor": with_chat(None)}, "a", "no chat template"),
        ("idefics3", {"template": "chat", "processor": with_chat(PARTS_ONLY)}, "a", "pass its processor"),
        ("llama", {"processor": "gpt2"}, "a", "tokenizer or processor"),
        ("llama", {}, "a </s> b", "control token"),
        ("llama", {}, zoo.task("idefics3", 1)[0], "only text can be read"),
        ("idefics3", {}, "<image> what?", "control token"),
        ("idefics3", {"template": "<image>{input}: {output}\n"}, "a", "Write {image}"),
        ("idefics3", {"image_size": 20}, "a", "multiples of 16"),
    ],
)
def test_a_prompt_that_cannot_be_written_is_refused(family, format, query, message):
    with pytest.raises(iv.IntervError, match=message):
        prompter(family, **format).prompts([], [iv.Example(query) if isinstance(query, str) else query])
