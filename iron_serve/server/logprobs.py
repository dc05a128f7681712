"""Log-probabilities, as OpenAI spells them and Ollama does too."""

from iron_serve.chat.conversation import Json
from iron_serve.chat.events import Candidate, Delta


def scored_tokens(delta: Delta) -> list[Json]:
    return [_candidate(token.chosen) | {"top_logprobs": list(map(_candidate, token.top))} for token in delta.scored]


def token_text(candidate: Candidate) -> str:
    """Part of a character is spelt as escapes, so that different tokens stay different."""
    try:
        return candidate.spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.spelling)


def _candidate(candidate: Candidate) -> Json:
    return {"token": token_text(candidate), "logprob": candidate.logprob, "bytes": list(candidate.spelling)}
