"""The example notebook, in a real kernel."""

from pathlib import Path

import nbformat
import pytest

from tests.runs import read_lines

NOTEBOOK = Path(__file__).parents[2] / "examples/grpo.ipynb"


def test_the_notebook_is_valid_and_has_no_outputs():
    nbformat.validate(notebook := nbformat.read(NOTEBOOK, 4))
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.workflow
@pytest.mark.usefixtures("prefect_server")
def test_the_notebook_trains_and_continues(toy, tmp_path, monkeypatch):
    from nbclient import NotebookClient

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # Otherwise the user's own kernel and profile would be used.
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(NOTEBOOK, 4)
    (parameters,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nMODEL, STEPS = {toy['model']['name']!r}, 2"
    NotebookClient(notebook, timeout=900, startup_timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert "step 2: " in printed
    assert "The run is finished after step 4." in printed
    assert "Warning" not in "".join(output.text for output in outputs if output.get("name") == "stderr")
    (table,) = (output.data["text/plain"] for output in outputs if output.output_type == "execute_result")
    assert "train/reward" in table

    run_dir = tmp_path / "runs/notebook"
    assert [line["step"] for line in read_lines(run_dir / "metrics.jsonl")] == [0, 1, 2, 3, 4]
    assert sorted(len(read_lines(file)) for file in run_dir.glob("inputs/*.jsonl")) == [16, 128]
    (source,) = (file.read_text() for file in run_dir.glob("inputs/*.txt"))
    assert "# length_cost = 0.01" in source
    assert "def last_number(text):" in source
