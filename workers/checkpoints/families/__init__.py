"""The model families that the decoder runs."""

from pathlib import Path

from moeray.workers.checkpoints.families.deepseek import DEEPSEEK
from moeray.workers.checkpoints.families.deepseek_v4 import DEEPSEEK_V4
from moeray.workers.checkpoints.families.deepseek_v41 import DEEPSEEK_V41
from moeray.workers.checkpoints.families.family import Family
from moeray.workers.checkpoints.families.flash_next import FLASH_NEXT
from moeray.workers.checkpoints.families.glm import GLM
from moeray.workers.checkpoints.families.glm_flash import GLM_FLASH
from moeray.workers.checkpoints.families.gpt_oss import GPT_OSS
from moeray.workers.checkpoints.families.granite import GRANITE
from moeray.workers.checkpoints.families.llama import LLAMA
from moeray.workers.checkpoints.families.minimax import MINIMAX
from moeray.workers.checkpoints.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from moeray.workers.checkpoints.families.qwen_next import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from moeray.workers.checkpoints.families.sparse import DEEPSEEK_V32, GLM_5
from moeray.workers.errors import UserError

FAMILIES = (
    DEEPSEEK,
    DEEPSEEK_V32,
    DEEPSEEK_V4,
    DEEPSEEK_V41,
    GLM,
    GLM_5,
    GLM_FLASH,
    GPT_OSS,
    GRANITE,
    LLAMA,
    MINIMAX,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    QWEN3_NEXT,
    QWEN3_5,
    QWEN3_5_MOE,
    FLASH_NEXT,
)


def family_of_config(model_type: str, source: Path) -> Family:
    return _find(model_type, {name: f for f in FAMILIES for name in f.model_types}, source)


def family_of_gguf(architecture: str, source: Path) -> Family:
    return _find(architecture, {n: f for f in FAMILIES for n in f.gguf_architectures}, source)


def _find(name: str, families: dict[str, Family], source: Path) -> Family:
    if name not in families:
        raise UserError(
            f"{source} has the architecture {name!r}, which moeray cannot run. "
            f"Choose a model of one of these: {', '.join(families)}."
        )
    return families[name]
