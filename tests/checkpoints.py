"""A byte-level tokenizer, and a real Llama checkpoint that writes whatever its prompt dictates.

The scripted model has one attention head, which looks exactly DISTANCE tokens back and repeats the
token after that one. So a script placed that far from the prompt's end is the reply, token for
token. A request cannot hold marker tokens, so each has a stand-in that the model reads as it.
"""

import json

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from parsers.markers import tags

END = "<|im_end|>"
DISTANCE = 900
CONFIDENCE = 30.0  # the scripted token's logit; every other is 0
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
PLAIN_TAGS = ("parameter", "function>", "invoke>", "atem:", "<｜DSML", "</｜DSML", "response>")


def marker_tokens(format):
    """Those of a format's tags that its real vocabularies hold as tokens."""
    if format.name == "smollm2":
        return []
    return sorted(tag for tag in tags(format) if not any(plain in tag for plain in PLAIN_TAGS))


def stand_in(index):
    return chr(0x4E00 + index) * 2


def byte_tokenizer(markers=(), words=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, "<|im_start|>", *markers])
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    return tokenizer


def save_tokenizer(folder, tokenizer, template=TEMPLATE):
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END, bos_token="<|im_start|>"
    )
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)


class Scripted:
    def __init__(self, folder, markers=(), template=TEMPLATE, words=(), **generation):
        self.folder = folder
        self.stand_ins = {marker: stand_in(i) for i, marker in enumerate([END, *markers])}
        self.tokenizer = byte_tokenizer(markers, [*self.stand_ins.values(), *words, POISON])
        save_tokenizer(folder, self.tokenizer, template)
        self._model().save_pretrained(folder)
        settings = {"eos_token_id": self.token(END), "temperature": 0.0} | generation
        (folder / "generation_config.json").write_text(json.dumps(settings))

    def token(self, text):
        (token,) = self.tokenizer.encode(text).ids
        return token

    def dictation(self, script):
        """The script as a request may hold it. A · inside a marker makes it plain text."""
        for marker in sorted(self.stand_ins, key=len, reverse=True):
            script = script.replace(marker, self.stand_ins[marker])
        return script.replace("·", "")

    def _model(self):
        size = self.tokenizer.get_vocab_size()
        head = size + size % 2
        config = LlamaConfig(
            vocab_size=size,
            hidden_size=2 * head,
            intermediate_size=2,
            num_hidden_layers=1,
            num_attention_heads=1,
            head_dim=head,
            max_position_embeddings=8192,
            attention_bias=True,
            rms_norm_eps=1e-12,
            eos_token_id=self.token(END),
        )
        model = LlamaForCausalLM(config).requires_grad_(False)
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        attention, identity = model.model.layers[0].self_attn, torch.eye(size)
        model.model.embed_tokens.weight[:, :size] = identity
        model.model.embed_tokens.weight[self.token(POISON)] = torch.nan
        # Rotating a constant query back by DISTANCE makes it meet the constant key just there.
        angles = model.model.rotary_emb.inv_freq * (1 - DISTANCE)
        attention.q_proj.bias[:] = torch.cat([angles.cos(), angles.sin()]) * 10 * head**0.5
        attention.k_proj.bias[: head // 2] = 1
        attention.v_proj.weight[:size, :size] = identity / (2 * head) ** 0.5
        attention.o_proj.weight[head : head + size, :size] = identity
        meaning = list(range(size))
        for marker, written in self.stand_ins.items():
            meaning[self.token(written)] = self.token(marker)
        model.lm_head.weight[:, head : head + size] = identity[:, meaning] * CONFIDENCE / head**0.5
        return model


POISON = "☠☠"  # its embedding is NaN
