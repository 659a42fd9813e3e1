"""Made-up questions in the benchmarks' official layouts, and in Hugging Face datasets."""

import json

import pytest
from PIL import Image

import interv as iv
from interv.tasks.images import open_image
from tests import zoo
from tests.retrieval import cases

VOTES = ["red", "pink", "pink", " "]
ANSWERS = [{"answer": each, "answer_confidence": "yes"} for each in VOTES]


def vqa(prefix, image=7, split="val2014", **mark):
    question = {"image_id": image, "question": "Colour? ", "question_id": 70}
    return {
        f"{prefix}OpenEnded_mscoco_val2014_questions.json": {"data_subtype": split, "questions": [question]},
        f"{prefix}mscoco_val2014_annotations.json": {"annotations": [question | {"answers": ANSWERS} | mark]},
    }


COCO, WIZ = "COCO_val2014_000000000007.jpg", "VizWiz_val_00000007.jpg"
CAPTIONS = [{"image_id": 7, "caption": text} for text in ("A red\nthing. ", "Pink.")]
LAYOUTS = {
    "vqav2": (vqa("v2_", multiple_choice_answer="red"), f"val2014/{COCO}", "Colour?", "red"),
    "okvqa": (vqa(""), f"images/val2014/{COCO}", "Colour?", "pink"),
    "vizwiz as vqa": (vqa("", WIZ, "VizWiz-validation"), f"val/{WIZ}", "Colour?", "pink"),
    "vizwiz": (
        {"Annotations/val.json": [{"image": WIZ, "question": "Colour?", "answers": ANSWERS}]},
        f"val/{WIZ}",
        "Colour?",
        "pink",
    ),
    "gqa": (
        {"val_balanced_questions.json": {"1": {"imageId": "n7", "question": "Colour?", "answer": "red"}}},
        "images/n7.jpg",
        "Colour?",
        "red",
    ),
    "coco": (
        {"annotations/captions_val2017.json": {"images": [{"id": 7, "file_name": "7.jpg"}], "annotations": CAPTIONS}},
        "val2017/7.jpg",
        "",
        "A red thing.",
    ),
}


def lay_out(folder, files, *images):
    for name, content in (files | dict.fromkeys(images, "")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_from_its_folder_and_its_file(name, tmp_path):
    files, image, question, output = LAYOUTS[name]
    lay_out(tmp_path, files, image)  # the image is no picture, so reading it would fail
    answers = {"gqa": ["red"], "coco": ["A red thing.", "Pink."]}.get(name, VOTES[:3])
    for path in (tmp_path, tmp_path / next(iter(files))):
        assert list(iv.Task.from_file(path)) == [iv.Example(question, output, tmp_path / image, answers=answers)]
    (tmp_path / image).parent.rename(tmp_path / "elsewhere")
    with pytest.raises(iv.IntervError, match=f"such as {image.rpartition('/')[2]}, were not found"):
        iv.Task.from_file(tmp_path)
    assert iv.Task.from_file(tmp_path, images=tmp_path / "elsewhere")[0].image.parent.name == "elsewhere"


QUESTIONS, ANNOTATIONS = vqa("")
TWO = {key: {"imageId": key, "question": "Colour?", "answer": "red"} for key in "78"}


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        (vqa("") | vqa("v2_"), ".", "several sets: OpenEnded.*, v2_"),
        (vqa(""), ANNOTATIONS, "Give the questions file"),
        ({QUESTIONS: vqa("")[QUESTIONS]}, ".", "no answer for question 70"),
        (vqa("", question_id=71), ".", "no answer for question 70"),
        (vqa("", image_id=8), ".", "disagree on question 70"),
        ({QUESTIONS: {"questions": [{}]}}, ".", "official layout.*data_subtype"),
        ({"captions_x.json": {"images": [], "annotations": [{"image_id": 7}]}}, ".", "official layout.*caption"),
        ({"a_questions.json": TWO}, ".", "question 8: the image 8.jpg is not in .*lacks 1 of 2"),
        ({"other.json": {"data": []}}, "other.json", "must hold a list"),
    ],
)
def test_a_wrong_layout_is_named(files, path, message, tmp_path):
    lay_out(tmp_path, files, f"val2014/{COCO}", "images/7.jpg")
    with pytest.raises(iv.IntervError, match=message):
        iv.Task.from_file(tmp_path / path)


def test_a_stray_file_makes_no_benchmark_and_a_benchmark_has_no_columns(tmp_path):
    lay_out(tmp_path / "classes", {"captions_mine.json": {"a.jpg": "A cat."}}, "cat/a.jpg")
    assert iv.Task.from_file(tmp_path / "classes")[0].output == "cat"
    lay_out(tmp_path / "gqa", {"a_questions.json": TWO})
    with pytest.raises(iv.IntervError, match="no columns to map"):
        iv.Task.from_file(tmp_path / "gqa", columns={"output": "fullAnswer"})


def test_a_test_split_can_be_asked(tmp_path):
    lay_out(tmp_path, {QUESTIONS: vqa("", split="test-dev2015")[QUESTIONS]}, "test2015/COCO_test2015_000000000007.jpg")
    assert iv.Task.from_file(tmp_path, labelled=False)[0].output == ""


@pytest.fixture(scope="module")
def datasets():
    return pytest.importorskip("datasets")


COLOURS = ["red", "green", "blue"]


def pictured(datasets, **columns):
    images = [Image.new("RGB", (8, 8), colour) for colour in COLOURS]
    return datasets.Dataset.from_dict({"image": images, **columns})


def test_labels_are_named_and_images_wait_until_they_are_used(datasets, monkeypatch):
    dataset = pictured(datasets, label=[0, 1, 2]).cast_column("label", datasets.ClassLabel(names=COLOURS))
    dataset, decoded, decode = dataset.select([2, 0]).with_format("torch"), [], datasets.Image.decode_example
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *a, **k: decoded.append(1) or decode(*a, **k))
    task = iv.Task.from_dataset(dataset, columns={"output": "label"})
    assert [each.output for each in task] == ["blue", "red"] and not decoded
    assert open_image(task[0]).getpixel((0, 0)) == (0, 0, 255)
    streamed = iv.Task.from_dataset(dataset.to_iterable_dataset(), columns={"output": "label"})
    assert [(each.output, open_image(each)) for each in streamed] == [(each.output, open_image(each)) for each in task]


def test_cvqa_from_its_folder(datasets, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    local = {"Question": ["Farbe?"] * 3, "Options": [["rot", "grün ", "blau"]] * 3, "Label": [0, 1, 2]}
    dataset = pictured(
        datasets, **local | {"Translated Question": ["Colour?"] * 3, "Translated Options": [COLOURS] * 3}
    )
    for shard in range(2):
        dataset.shard(2, shard).to_parquet(tmp_path / f"data/test-0000{shard}-of-00002.parquet")
    task = iv.Task.from_file(tmp_path)
    assert (task[1].input, task[1].output, task[1].options) == ("Farbe?", "grün", ("rot", "grün", "blau"))
    english = iv.Task.from_file(tmp_path, columns={"input": "Translated Question", "options": "Translated Options"})
    assert [(each.output, open_image(each).getpixel((0, 0))) for each in english][2] == ("blue", (0, 0, 255))
    next(tmp_path.glob("data/*")).unlink()
    with pytest.raises(iv.IntervError, match="1 of its 2 shards"):
        iv.Task.from_file(tmp_path)


def test_lazy_images_work_wherever_others_do(datasets, tmp_path):
    votes = [[{"answer": colour}] * 2 for colour in COLOURS]
    lazy = iv.Task.from_dataset(pictured(datasets, input=["a"] * 3, output=COLOURS, answers=votes))
    plain = [iv.Example("a", each.output, open_image(each), answers=[each.output] * 2) for each in lazy]
    for number, task in enumerate((lazy, plain)):
        iv.trace(*zoo.build("idefics3"), task[:2], task[2:]).save(tmp_path / f"{number}.safetensors")
    ours, theirs = (iv.Traces.load(tmp_path / f"{number}.safetensors") for number in range(2))
    assert ours.queries == theirs.queries and all(ours.change(s).equal(theirs.change(s)) for s in ours.explicit)
    (index := cases.build(lazy)).save(tmp_path / "index")
    assert list(index.load(tmp_path / "index", index.encoder).examples) == plain


def test_bad_datasets_are_named(datasets):
    def labelled(*labels):
        kinds = datasets.Features(text=datasets.Value("string"), output=datasets.ClassLabel(names=COLOURS))
        return datasets.Dataset.from_dict({"text": ["a"] * len(labels), "output": labels}, kinds)

    for dataset, columns, message in (
        (datasets.DatasetDict(train=labelled(0)), None, "train. Give one split"),
        (labelled(0), None, "no 'input' column; it has 'text', 'output'"),
        (labelled(0, -1), {"input": "text"}, "row 2 has the label -1"),
        (datasets.Dataset.from_list([{"input": "1+1", "output": 2, "options": [1, 2, 3]}]), None, "or its position"),
        (labelled(), {"input": "text"}, "no rows"),
        ([{"input": "a"}], None, "use iv.Task"),
    ):
        with pytest.raises(iv.IntervError, match=message):
            iv.Task.from_dataset(dataset, columns=columns)
    with pytest.raises(iv.IntervError, match="image cannot be read"):
        open_image(iv.Example("a", image=lambda: None))
