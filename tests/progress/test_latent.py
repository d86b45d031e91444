import numpy as np
import pytest
import transformers

from vla_rl import UserError
from vla_rl.progress import LatentDistance
from vla_rl.progress._latent import success_centres

SMALL = {"hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODERS = {
    "clip": lambda: transformers.CLIPConfig(vision_config=SMALL | {"image_size": 64}, text_config=SMALL),
    "vjepa2": lambda: transformers.VJEPA2Config(**SMALL, crop_size=32, frames_per_clip=4, pred_num_hidden_layers=1),
    "videomae": lambda: transformers.VideoMAEConfig(**SMALL, image_size=32, num_frames=4),
}


def test_successes_cluster_as_dbscan_would():
    points = np.array([[0, 0], [0.2, 0], [0.4, 0], [10, 10], [10, 10.2], [5, -8]])
    assert success_centres(points) == pytest.approx(np.array([[0.2, 0], [10, 10.1]]))
    assert success_centres(points[[0, 3, 5]]) == pytest.approx(points[[0, 3, 5]].mean(0, keepdims=True))


@pytest.mark.parametrize("encoder", ["facebook/dinov2-small", *ENCODERS])
def test_any_image_or_video_encoder_measures_the_distance(encoder, grey_clip, tmp_path):
    if encoder in ENCODERS:
        transformers.set_seed(0)
        transformers.AutoModel.from_config(ENCODERS[encoder]()).save_pretrained(encoder := str(tmp_path))
    model, whole = LatentDistance(encoder, None if encoder == str(tmp_path) else 56, shots=1), [0, 80, 160, 240]
    same, stalled, frozen = (
        model.progress(grey_clip(levels, examples=[whole]), "go") for levels in (whole, [0, 80, 80, 80], [0] * 4)
    )
    assert same[0] == 0 and same[-1] == pytest.approx(1, abs=1e-3) and stalled[-1] < 0.95 and not frozen.any()
    with pytest.raises(UserError, match="examples=PATH"):
        model.progress(grey_clip(whole), "go")


def test_a_text_model_is_no_encoder():
    with pytest.raises(UserError, match="reads no images"):
        LatentDistance("sentence-transformers/all-MiniLM-L6-v2")
