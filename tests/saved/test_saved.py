import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch

import hyperloss as hl
from tests.saved import objects

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def float32(float64):
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_torch_save_file_of_a_release_opens_whole(release):
    saved = torch.load(Path(__file__).with_name(f"objects-{release}.pt"), weights_only=False)
    torch.testing.assert_close(objects.use(saved["objects"]), saved["results"])


def test_objects_that_have_been_used_can_be_saved_again():
    made, file = objects.make(), io.BytesIO()
    results = objects.use(made)
    torch.save(made, file)
    file.seek(0)
    torch.testing.assert_close(objects.use(torch.load(file, weights_only=False)), results)


def test_new_files_name_only_public_classes_of_the_engine():
    made, file = objects.make(), io.BytesIO()
    objects.use(made)
    torch.save(
        [made, hl.Trainer(made["target"], made["sets"], made["loss_fn"], made["optimizer"])], file
    )
    with zipfile.ZipFile(file) as archive:
        operations = pickletools.genops(archive.read("archive/data.pkl"))
        paths = {argument for operation, argument, _ in operations if operation.name == "GLOBAL"}
    assert {
        path for path in paths if path.startswith(("hyperloss._engine", "hyperloss._training"))
    } == {
        "hyperloss._engine.arguments PerSet",
        "hyperloss._engine.arguments Ragged",
        "hyperloss._engine.losses Supervised",
        "hyperloss._engine.target Target",
        "hyperloss._training.history History",
        "hyperloss._training.trainer _rebuilt",
    }


def test_a_pickled_trainer_goes_on():
    saved = torch.load(Path(__file__).with_name("trainer-0.2.0.pt"), weights_only=False)
    torch.testing.assert_close([saved["run"].step(*saved["batch"]) for _ in "ab"], saved["losses"])


def test_modules_that_lost_heads_and_branches_open_whole():
    from tests.resizing import networks

    folder = Path(__file__).parent
    saved = torch.load(folder / "resized-0.2.0.pt", weights_only=False)
    for module in saved["module"], hl.load_resized(networks.encoder(), saved["state"]).eval():
        torch.testing.assert_close(networks.output(module, saved["inputs"]), saved["output"])
    gpt2 = hl.load_pretrained(networks.hf.AutoModelForCausalLM, folder / "resized-gpt2-v1")
    torch.testing.assert_close(networks.output(gpt2, saved["text"]), saved["logits"])


def test_modules_whose_forward_or_config_was_adjusted_open_whole():
    from tests.pruning.architectures import small_gpt
    from tests.resizing.networks import hf

    folder = Path(__file__).parent
    saved = torch.load(folder / "resized-0.3.0.pt", weights_only=False)
    assert {"resized_first_heads", "resized_away"} <= {n.split(".")[-1] for n in saved["state"]}
    for module in saved["module"], hl.load_resized(small_gpt(), saved["state"]):
        torch.testing.assert_close(module(saved["text"]), saved["output"])
    assert (saved["config"].heads, saved["config"].width) == (2, 32)
    phi3 = hl.load_pretrained(hf.AutoModelForCausalLM, folder / "resized-phi3-v1")
    assert any("resized_config_" in name for name in phi3.state_dict())
    torch.testing.assert_close(phi3(saved["text"]).logits, saved["logits"])
