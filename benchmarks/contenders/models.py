"""The small dict as the types that programs give to ``body=``."""

from dataclasses import dataclass

from pydantic import BaseModel


@dataclass
class Move:
    n: int
    user: str
    action: str
    x: int
    y: int
    seen: bool


class MoveModel(BaseModel):
    n: int
    user: str
    action: str
    x: int
    y: int
    seen: bool


MODELS = {"dataclass": Move, "pydantic": MoveModel}
