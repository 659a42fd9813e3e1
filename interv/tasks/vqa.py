"""VQA accuracy (Antol et al., 2015). Answers are always normalised, even where all the annotators agree."""

import re

from interv.errors import IntervError
from interv.tasks.example import Example

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_COUNTED = "zero one two three four five six seven eight nine ten"
_CONTRACTED = """
    'ow's'at 'twas ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't
    he'd he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am might've mightn't mightn't've must've mustn't
    needn't not've o'clock oughtn't shan't she'd've should've shouldn't shouldn't've somebody'd've somebody'll
    somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've wasn't we'd've we've weren't what'll what're
    what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't would've
    wouldn't wouldn't've y'all y'all'd've y'all'll you'd you'd've you'll you're you've
"""
_WORDS = {"none": "0", "somebody'd": "somebodyd"} | {word: str(n) for n, word in enumerate(_COUNTED.split())}
_WORDS |= {word[:i] + word[i + 1 :]: word for word in _CONTRACTED.split() for i, c in enumerate(word) if c == "'"}
ARTICLES = ("a", "an", "the")
_AGREEING = 3  # annotators who make an answer wholly right


def normalised(answer: str) -> str:
    given = text = re.sub(r"[\t\n]", " ", answer).strip()
    grouped_digits = re.search(r"\d,\d", given)
    for mark in _MARKS:
        text = text.replace(mark, "" if grouped_digits or f"{mark} " in given or f" {mark}" in given else " ")
    words = re.sub(r"\.(?!\d)", "", text).lower().split()
    return " ".join(_WORDS.get(word, word) for word in words if word not in ARTICLES)


def vqa_accuracy(prediction: str, example: Example) -> float:
    """Averaged over leaving out each annotator in turn."""
    if len(example.answers) <= _AGREEING:
        raise IntervError(
            f"{example.where} lists {len(example.answers)} answers, and VQA accuracy needs over {_AGREEING}. "
            "Put every annotator's in 'answers', repeats included, or use another metric."
        )
    wanted = normalised(prediction)
    agrees = [normalised(answer) == wanted for answer in example.answers]
    return sum(min(1, (sum(agrees) - own) / _AGREEING) for own in agrees) / len(agrees)
