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


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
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
