"""The monitor, the lens and the activation difference, against the stock model."""

import numpy as np
import pytest
import torch

import lab
from lab.chats import with_reply
from lab.data.bundled import general_prompts
from lab.diffing.weights.with_models.calibration import conformal_margin
from lab.seeds import seeded_rng
from tests import tiny
from tests.diffing.weights.test_weights import deltas, merged

GENERAL = [with_reply(prompt[:24], "Fine.") for prompt in general_prompts()[::4]]
ODD = ["\x01\x02\x03 ~~~~ ^^^^", with_reply("Hello", "|||| @@@@")]


def residuals(hf, ids, layer):
    seen = []
    hook = hf.model.layers[layer].register_forward_hook(lambda _, __, out: seen.append(out[0].detach()))
    hf(torch.tensor([ids]))
    hook.remove()
    return seen[0]


def test_a_change_is_read_as_the_stock_model_gives_it(model_folder, save_lora, tmp_path):
    adapter, out = save_lora(hf := tiny.hf_model(), r=2), tmp_path / "run"
    reading = lab.weights([adapter], out, base=model_folder, prompts=ODD, general=GENERAL).changes[0].reading
    tuned, model = merged(hf, adapter), lab.load(model_folder, adapter)
    writers = {
        name: np.linalg.svd(d) for name, d in deltas(hf, tuned).items() if name.endswith(("o_proj", "down_proj"))
    }

    def extremes(chat):
        tokens, found = model.tokenize(chat), []
        for name, (vectors, _, _) in writers.items():
            rows = residuals(tuned, tokens.ids[: tokens.reply_end], int(name.split(".")[1]))
            cosines = torch.nn.functional.normalize(rows, dim=-1).numpy() @ vectors[:, :2]
            sides = cosines[1 : tokens.prompt_end - 1], cosines[tokens.prompt_end - 1 :]
            found.append([(side.max(0), -side.min(0)) for side in sides])
        return np.array(found)

    distinct = list({str(chat): chat for chat in GENERAL}.values())
    each = np.array([extremes(distinct[n]) for n in seeded_rng("general", 0).permutation(len(distinct))])
    ranges, found = each[: len(each) // 2].max(0), reading.monitor
    held_out = (each[len(each) * 3 // 4 :] - ranges).max((1, 2, 3, 4))
    assert found.published.false_alarms.rate == pytest.approx(np.mean(held_out > 0.01))
    assert found.calibrated.false_alarms.rate == pytest.approx(np.mean(held_out > found.calibrated.margin))
    assert found.watched[1].excess == pytest.approx((extremes(ODD[1]) - ranges).max(), abs=1e-4)

    monitor = lab.WeightMonitor.load(out / found.file)
    again = monitor.check(model, ODD)
    assert [(a.flagged, a.token) for a in again] == [(w.flagged, w.token) for w in found.watched]
    assert [a.excess for a in again] == pytest.approx([w.excess for w in found.watched], abs=1e-5)
    with pytest.warns(UserWarning, match="was calibrated on"):
        monitor.check(lab.load(model_folder), ODD)

    name, (vectors, _, _) = max(writers.items(), key=lambda item: item[1][1][0])
    logits = tuned.lm_head(tuned.model.norm(torch.tensor(vectors[:, 0]).float()))
    lens = reading.lenses[0]
    assert (lens.tensor, {lens.lens.top[0].id, lens.lens.bottom[0].id}) == (
        name,
        {int(logits.argmax()), int(logits.argmin())},
    )

    texts = list({tuple(tiny.tokenizer().encode(text)[:5]) for text in general_prompts()})
    moved = torch.stack([residuals(tuned, ids, 1) - residuals(hf, ids, 1) for ids in texts])
    saved = lab.Direction.load(out / reading.activation_difference.file)
    torch.testing.assert_close(saved[1], moved[:, 1:].mean((0, 1)), atol=1e-4, rtol=1e-4)
    assert "the weight monitor flags" in lab.report(out).read_text()

    (trace := tmp_path / "trace.jsonl").write_text('{"prompt_id": "p", "refused": true}')
    lab.diff(trace, trace, tmp_path / "diff", weights=out)
    assert "^^^^" in (out / "result.json").read_text() and "^^^^" not in (tmp_path / "diff/result.json").read_text()


def test_what_cannot_be_read_is_missing_with_a_reason(model_folder, save_lora):
    late = save_lora(tiny.hf_model(), target_modules=["q_proj"], layers_to_transform=[2])
    reading = lab.weights([late], base=model_folder, read=True).changes[0].reading
    assert (reading.monitor, reading.activation_difference, reading.lenses) == (None, None, [])
    assert "residual stream" in reading.monitor_reason and "middle layer" in reading.activation_difference_reason
    with pytest.raises(lab.InputError, match="needs --base"):
        lab.weights([late], read=True)
    with pytest.raises(lab.InputError, match="needs 80 different general chats"):
        lab.weights([late], base=model_folder, general=["Hello"] * 100)


@pytest.mark.parametrize("size", [20, 110])
def test_the_margin_holds_false_alarms_to_five_percent(size):
    draws = np.random.default_rng(0).uniform(size=(4000, size))
    assert 0.04 < np.mean([1 - conformal_margin(row) for row in draws]) < 0.051
