"""Tiny random models of every supported family, with real processors around a toy tokenizer.

Hidden size, heads, head width and depth all differ, and norm weights are random, so that a mix-up cannot pass.
"""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.models.idefics2.image_processing_pil_idefics2 import Idefics2ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import interv as iv

TEXT = ("llama", "mistral", "gpt2", "qwen2", "qwen3", "gemma2", "phi3", "olmo2")
VISION = ("idefics3", "idefics2", "llava_next", "llava")
DECODERS = TEXT + VISION
FAMILIES = (*DECODERS, "bert")
LAYERS, WIDTH, WINDOW = 3, 40, 1024

WORDS = "red green blue yellow circle square triangle hot cold big small up down fast slow old new".split()  # noqa: SIM905
_SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_CHAT = (
    "{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.content is string %} {{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% else %} {{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def tokenizer():
    """Byte-level BPE. The words in WORDS are one token after a space, and other text takes several."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([f"User Assistant Mode\n\n {word}" for word in WORDS] + ["\n\n"], trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=_CHAT
    )


def build(family, *, seed=0, **overrides):
    """A new model and its processor. `overrides` change the text stack's config."""
    processor = _processor(family)
    vocabulary = len(getattr(processor, "tokenizer", processor))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = _model(
            family, {"vocab_size": vocabulary, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}, overrides
        )
        with torch.no_grad():
            for weight in model.parameters():
                if weight.ndim == 1:
                    weight.add_(0.2 * torch.randn_like(weight))
                else:
                    weight.normal_(std=0.2)
    return model.eval(), processor


def _model(family, tokens, overrides):
    shape = {
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": WINDOW,
    }
    llama = tokens | shape | {"intermediate_size": 56, "num_key_value_heads": 2, "head_dim": 6} | overrides
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 8}
    match family:
        case "llama":
            return tf.LlamaForCausalLM(tf.LlamaConfig(**llama))
        case "mistral":
            return tf.MistralForCausalLM(tf.MistralConfig(**{"sliding_window": 7} | llama))
        case "qwen2":  # its first layer sees everything, and the others slide
            sliding = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
            return tf.Qwen2ForCausalLM(tf.Qwen2Config(**sliding | llama))
        case "gemma2":
            caps = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 3}
            return tf.Gemma2ForCausalLM(
                tf.Gemma2Config(**caps | {"sliding_window": 7, "tie_word_embeddings": False} | llama)
            )
        case "qwen3" | "phi3" | "olmo2" | "granite" | "smollm3":
            return tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **llama))
        case "gpt2":
            return tf.GPT2LMHeadModel(tf.GPT2Config(**tokens | shape | {"tie_word_embeddings": False} | overrides))
        case "bert":
            return tf.BertModel(tf.BertConfig(**tokens | shape | {"intermediate_size": 56} | overrides))
    common = {"text_config": llama | {"model_type": "llama"}, "vision_config": vision, "image_token_id": 3}
    match family:
        case "idefics3":
            return tf.Idefics3ForConditionalGeneration(tf.Idefics3Config(**common, scale_factor=2, pad_token_id=0))
        case "idefics2":
            perceiver = {"hidden_size": WIDTH, "resampler_n_latents": 3, "resampler_depth": 1, "resampler_n_heads": 2}
            perceiver |= {"resampler_head_dim": 8, "num_key_value_heads": 1}
            common["text_config"] |= {"model_type": "mistral", "sliding_window": None}
            return tf.Idefics2ForConditionalGeneration(tf.Idefics2Config(**common, perceiver_config=perceiver))
    common["image_token_index"] = common.pop("image_token_id")
    if family == "llava":
        return tf.LlavaForConditionalGeneration(tf.LlavaConfig(**common, image_seq_length=16))
    return tf.LlavaNextForConditionalGeneration(tf.LlavaNextConfig(**common, image_grid_pinpoints=_GRIDS))


_GRIDS = [[32, 64], [64, 32], [64, 64]]


def _processor(family):
    common = {"tokenizer": tokenizer(), "chat_template": _CHAT}
    match family:
        case "idefics3":
            images = Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
            return tf.Idefics3Processor(images, image_seq_len=4, **common)
        case "idefics2":
            images = Idefics2ImageProcessorPil(size={"shortest_edge": 16, "longest_edge": 32})
            return tf.Idefics2Processor(images, image_seq_len=3, **common)
        case "llava":
            images = tf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
            options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
            return tf.LlavaProcessor(images, **options, **common)
        case "llava_next":
            images = tf.LlavaNextImageProcessorPil(
                size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}, image_grid_pinpoints=_GRIDS
            )
            options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
            return tf.LlavaNextProcessor(images, **options, **common)
    return common["tokenizer"]


def task(family, count=40):
    """Examples of mixed length that the family can read: words, or scenes cropped to mixed shapes."""
    if family in VISION:
        scenes = enumerate(iv.scenes(count, alpha=0.5, size=48))
        return iv.Task(
            iv.Example(s.input + " up" * (i % 3), s.output, s.image.crop((0, 0, 48, 48 - 8 * (i % 3))))
            for i, s in scenes
        )
    return iv.Task(
        iv.Example(f"{WORDS[i % len(WORDS)]} {i}" + " up" * (i % 4), WORDS[i % 5] + "ish" * (i % 3 == 0))
        for i in range(count)
    )
