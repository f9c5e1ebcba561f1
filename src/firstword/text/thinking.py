"""The ways in which model families mark their reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    """The markers that a model writes around its reasoning."""

    opener: str
    closer: str
    label: str = ""  # a word after the opener that is not part of the reasoning
    lead: str = ""  # whitespace that starts the answer, with or without reasoning
    content_tags: tuple[str, ...] = ()  # the two tags around content that follows reasoning
    is_prose: bool = False  # the markers are plain words, which count only if the prompt has them

    @property
    def forced_opener(self) -> str:
        """The text that opens reasoning which a client has begun."""
        return self.opener if self is ANALYSIS else f"{self.lead}{self.opener}{self.label}\n"

    @property
    def forced_closer(self) -> str:
        """The text that ends reasoning which is cut short, as the model itself would end it."""
        return f"\n{self.closer}" if self.closer in ("</think>", "<channel|>") else self.closer


ANALYSIS = Thinking("<|channel|>analysis<|message|>", "<|end|>")
_KINDS = (
    Thinking("<|channel>", "<channel|>", label="thought"),  # Gemma 4
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    Thinking("Here is my thought process:", "Here is my response:", is_prose=True),  # Granite 3.2
    Thinking("<think>", "</think>"),
)


def detect(template: str) -> Thinking | None:
    """Returns the markers that a chat template's source knows, if it knows any."""
    if ANALYSIS.opener in template:
        return ANALYSIS
    if "<think></think>" in template and "<response></response>" in template:  # Granite 3.3
        return Thinking("<think>", "</think>", content_tags=("<response>", "</response>"))
    if "[gMASK]" in template and r"\n<think>" in template:  # GLM 4.5 and 4.6
        return Thinking("<think>", "</think>", lead="\n")
    return next((t for t in _KINDS if t.closer in template or t.opener in template), None)
