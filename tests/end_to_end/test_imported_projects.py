"""Another trainer's project, from its own files through `tunerd import` to a finished run."""

from safetensors import safe_open

from tests.support.daemon import cli
from tests.support.data import write_images
from tunerd import load_spec

CONFIG = """
train_data_dir = "img"
reg_data_dir = "reg"
caption_extension = ".txt"
shuffle_caption = true
resolution = "64,64"
network_module = "networks.lora"
network_args = ["conv_dim=4", "conv_alpha=1"]
learning_rate = 1e-3
train_batch_size = 4
max_train_epochs = 1
"""


def test_a_kohya_project_trains_as_it_is(daemon, models, tmp_path):
    (write_images(tmp_path / "img" / "2_red fox", [(64, 64)] * 3) / "000.txt").unlink()
    write_images(tmp_path / "img" / "2_red fox" / "rejects", [(64, 64)], seed=77)  # kohya does not look there.
    for caption in write_images(tmp_path / "reg" / "1_fox", [(64, 64)] * 9).glob("*.txt"):
        caption.unlink()
    (tmp_path / "config.toml").write_text(CONFIG)
    model = f"--pretrained_model_name_or_path={models['sdxl']}"

    result = cli("import", "kohya", "sdxl_train_network.py", model, "--config_file", "config.toml", cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    (tmp_path / "spec.yaml").write_text(result.stdout)
    spec = load_spec(tmp_path / "spec.yaml")
    assert (daemon.client.inspect(spec).images, spec.steps) == (12, 3)  # kohya's epoch: 6 samples, and 6 of the class.
    run = daemon.client.start(spec)
    run.wait()
    run.download(tmp_path / "out")
    with safe_open(next((tmp_path / "out").glob("*.safetensors")), "pt") as file:
        trained = [key for key in file.keys() if "lora_up" in key and file.get_tensor(key).any()]  # noqa: SIM118
    for part in ("lora_te1_", "lora_te2_", "_attn2_to_k", "_ff_net_2", "_conv1"):
        assert any(part in key for key in trained), part
