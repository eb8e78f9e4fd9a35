"""Builds the tokenizer that a GGUF describes.

transformers can too, but it guesses at an unknown `pre`, leaves out normalisers and
`ignore_merges`, and lets SentencePiece's merges build a control token from a user's text.
"""

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers.tokenization_utils_base import generate_merges

from server.prompt.gguf.metadata import TokenizerMetadata, unusable
from server.prompt.gguf.schemes import Scheme, find_scheme
from server.prompt.gguf.tokens import Tokens, sort_tokens

SPACE = "▁"  # as SentencePiece spells it
# Phi-3's other added tokens swallow the blanks after them, which a GGUF does not record.
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")

Merges = list[tuple[str, str]]


def build_tokenizer(metadata: TokenizerMetadata) -> Tokenizer:
    if metadata.model == "gpt2":
        scheme = find_scheme(metadata.pre, metadata.architecture)
        tokenizer, add_bos = _byte_level(metadata, scheme), scheme.add_bos
    else:
        tokenizer, add_bos = _sentencepiece(metadata), True
    _wrap(tokenizer, metadata, add_bos if metadata.add_bos is None else metadata.add_bos)
    return tokenizer


def _byte_level(metadata: TokenizerMetadata, scheme: Scheme) -> Tokenizer:
    tokens = sort_tokens(metadata, metadata.tokens)
    merges = _listed_merges(metadata, tokens)
    tokenizer = Tokenizer(BPE(tokens.vocabulary, merges, ignore_merges=scheme.ignore_merges))
    if scheme.nfc or metadata.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(split), "isolated") for split in scheme.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _add_tokens(tokenizer, tokens)
    return tokenizer


def _sentencepiece(metadata: TokenizerMetadata) -> Tokenizer:
    """Gemma 4's is the same kind of BPE, but comes with its merges."""
    # The converter writes Gemma's runs of spaces with real ones.
    texts = [text if text.strip(" ") else SPACE * len(text) for text in metadata.tokens]
    tokens = sort_tokens(metadata, texts)
    is_gemma4 = metadata.model == "gemma4"
    merges = _listed_merges(metadata, tokens) if is_gemma4 else _scored_merges(metadata, tokens)
    tokenizer = Tokenizer(BPE(tokens.vocabulary, merges, byte_fallback=True))
    is_phi3 = metadata.architecture == "phi3"
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if is_gemma4 or not metadata.add_space_prefix or metadata.prepend_scheme == "never":
        tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    else:
        steps.append(decoders.Strip(" ", left=1))
        if is_phi3:  # It puts a space even before a text that starts with one.
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
            )
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
                SPACE, metadata.prepend_scheme, split=False
            )
    tokenizer.decoder = decoders.Sequence(steps)
    _add_tokens(tokenizer, tokens, rstrip=is_phi3)
    return tokenizer


def _listed_merges(metadata: TokenizerMetadata, tokens: Tokens) -> Merges:
    if metadata.merges is None:
        raise unusable("it has no merges")
    merges, vocabulary = [], tokens.vocabulary
    for merge in metadata.merges:
        left, _, right = merge.partition(" ")
        if (joined := left + right) in tokens.markers:
            continue
        if not (left in vocabulary and right in vocabulary and joined in vocabulary):
            raise unusable(f"the merge {merge!r:.60} has a token that is not in the vocabulary")
        merges.append((left, right))
    return merges


def _scored_merges(metadata: TokenizerMetadata, tokens: Tokens) -> Merges:
    """SentencePiece has no list of merges. It joins the pair that makes the best-scored token."""
    scores = metadata.scores or []
    # A file made from a tokenizer.json has one score for all, but its tokens are in order.
    if len(set(scores)) < 2:
        scores = [-float(id_) for id_ in range(len(metadata.tokens))]
    # The converter overwrites the scores of user-defined tokens, which SentencePiece ranks first.
    ranked = {
        text: 0.0 if metadata.types[id_] == TokenType.USER_DEFINED else scores[id_]
        for text, id_ in tokens.vocabulary.items()
    }
    merges: Merges = generate_merges(tokens.vocabulary, ranked, skip_tokens=tokens.markers)
    return merges


def _add_tokens(tokenizer: Tokenizer, tokens: Tokens, rstrip: bool = False) -> None:
    """Those that are past the BPE's vocabulary take the next ids, which are their own."""
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                special=text in tokens.controls,
                normalized=False,
                rstrip=rstrip and text not in _PHI3_UNSTRIPPED,
            )
            for text in tokens.added
        ]
    )


def _wrap(tokenizer: Tokenizer, metadata: TokenizerMetadata, add_bos: bool) -> None:
    """Puts BOS and EOS around a plain completion's prompt. A chat's template writes its own."""
    ids = metadata.named_ids()
    before = ["bos"] if add_bos and "bos" in ids else []
    after = ["eos"] if metadata.add_eos else []
    tokenizer.post_processor = TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[(name, ids[name]) for name in before + after],
    )
