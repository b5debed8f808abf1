"""Every setting has an effect, and a test that shows it."""

import ast
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import column, train, write_rows

import homespun
from homespun.settings.schema import Settings
from homespun.training.job import load_new_job
from homespun.training.resolve import resolve

ROOT = Path(__file__).parents[1]
# Each changes the result of a tiny run, on each back end.
ALONE = {
    "layers": 1,
    "width": 16,
    "mlp_width": 32,
    "heads": 2,
    "kv_heads": 1,
    "tie_embeddings": True,
    "init": "random",
    "head_dim": 4,
    "attention_bias": True,
    "mlp_bias": True,
    "rope_theta": 50,
    "norm_eps": 0.1,
    "vocab_size": 270,
    "seq_len": 16,
    "optimizer": "adamw",
    "lr": 0.05,
    "schedule": "constant",
    "warmup": 4,
    "min_lr_ratio": 0.5,
    "weight_decay": 5,
    "beta1": 0.5,
    "beta2": 0.5,
    "eps": 0.01,
    "momentum": 0.1,
    "nesterov": False,
    "grad_clip": 0,
    "average": 0.5,
    "embedding_lr_ratio": 4,
    "seed": 1,
    "attention_mask": "window(4)",
    "attention_score": "alibi",
    "val_tokens": 9,
    "batch_size": 2,
    "steps": 3,
    "val_data": "corpus.jsonl",
    "max_rows": 30,
    "weight_storage": "bfloat16",
    "precision": "bfloat16",
    "special_tokens": "bos=<s>,eos=</s>",
}
# These need another setting beside them.
SHAMPOO, YARN = {"optimizer": "shampoo", "steps": 12}, {"rope_scaling": "yarn", "rope_factor": 2}
BESIDE = {
    "rope_scaling": ("linear", YARN),
    "rope_factor": (8, YARN),
    "optimizer_bits": (8, {"init": "random"}),
    "shampoo_block": (8, SHAMPOO),
    "shampoo_every": (1, SHAMPOO),
    "shampoo_start": (4, SHAMPOO),
}
# The rest show in other ways, which these tests look at.
ELSEWHERE = {
    "start_step": "start_step_enters_the_schedule_and_the_data",
    "micro_batch recompute": "micro_batches_follow_their_settings",
    "name overwrite": "a_renamed_run_goes_on_and_an_overwritten_one_starts_over",
    "model": "a_run_is_a_model_to_fine_tune",
    "continue_from": "its_config_repeats_it_and_the_other_commands_take_the_setting",
    "from_scratch": "any_config_pretrains_from_scratch_but_only_when_asked",
    "trust_remote_code": "remote_code_runs_only_when_asked",
    "attention_code": "own_code_trains_alike_resumes_and_is_not_run_unasked",
    "attention_block": "attention_is_computed_in_blocks_of_the_given_size",
    "lora_rank lora_alpha lora_dropout lora_targets lora_layers": "each_adapter_setting_has_an_effect",
    "quant_bits train_on chat_template": "each_adapter_setting_has_an_effect",
    "objective beta reward group_size max_new_tokens temperature teacher": "an_objective_refuses_the_others_settings",
    "nll_weight simpo_gamma desirable_weight undesirable_weight": "loss_and_gradient_are_trls",
    "reward_weights": "loss_and_gradient_are_those_of_trls_grpo",
    "reward_timeout": "a_reward_that_fails_stops_the_run_which_goes_on_once_it_is_mended",
    "teacher_top_k": "a_few_tokens_and_the_rest_give_the_divergence_of_those_outcomes",
    "on_policy": "the_rows_decide_whose_answers_are_taught",
    "method": "a_taught_fact_survives_every_export",
    "adapter": "starts_from_an_adapter_of_peft_or_mlx_lm",
    "image_max_pixels": "larger_images_cost_more_and_a_7b_model_fits_24_gb",
    "train_vision": "loss_and_gradient_equal_transformers",
    "image_cache": "a_frozen_tower_runs_once_for_each_image_within_the_disk_limit",
    "data": "data_may_move_but_not_change",
    "mix": "a_mixture_follows_its_weights_and_cycles_each_source",
    "hub_tokens": "hub_tokens_bounds_the_download",
    "skip_bad_rows": "cut_and_dropped_rows_are_counted_alike_by_preview_and_train",
    "parse_special_tokens": "special_tokens_in_the_data_are_text_unless_asked",
    "columns": "other_column_names",
    "tokenizer": "an_existing_tokenizer",
    "epochs tokens": "lengths",
    "minutes": "minutes_end_on_time_with_the_decay_complete",
    "patience min_delta": "early_stopping_resumes_with_its_count",
    "lr_sweep": "the_finder_plots_its_sweep_and_leaves_the_weights_alone",
    "device": "resumes_on_the_other_back_end",
    "memory_limit": "a_real_process_stays_under_its_limit",
    "offload": "on_offloads_all_that_can_be",
    "force": "a_run_that_does_not_fit_is_refused_unless_forced",
    "compile": "compiled_equals_eager",
    "eval_every": "the_run_folder",
    "save_every": "several_stop_the_run_and_keep_the_good_checkpoint",
    "sample_prompts": "samples_are_written_at_each_validation",
    "profile": "profile",
    "track wandb_project": "trackers_get_every_step",
    "machines listen": "a_joiner_waits_for_the_job_and_trains_it_with_its_own_settings",
    "hosts host_index": "hosts_start_in_any_order_and_a_code_protects_them",
    "sync_every": "local_steps_learn_and_keep_their_outer_state",
    "shard": "sharded_muon_and_uneven_slices_save_the_one_format",
    "peer_timeout restarts": "a_frozen_machine_is_named_and_restarts_are_bounded",
}


def test_no_setting_is_without_a_test():
    assert {*ALONE, *BESIDE, *" ".join(ELSEWHERE).split()} == set(Settings.model_fields)

    sources = {}
    for path in ROOT.glob("tests/test_*.py"):
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.FunctionDef):
                sources[node.name] = ast.unparse(node).replace("-", "_").replace(node.name, "")
    unused = [
        (setting, test)
        for settings, test in ELSEWHERE.items()
        for setting in settings.split()
        if not re.search(rf"(?<![a-z]){setting}\b", sources.get(f"test_{test}", ""))
    ]
    assert not unused, str(unused)


@pytest.mark.parametrize("device", ["cpu", pytest.param("mlx:cpu", marks=pytest.mark.slow)])
def test_each_changes_the_result_by_more_than_rounding(device):
    results = {}

    def result(settings):
        key = str(settings)
        if key not in results:
            run = train(f"run-{len(results)}", device=device, **settings)
            results[key] = np.array([run.loss, run.val_loss])
        return results[key]

    def effect(change, beside):
        return np.abs(result(beside | change) - result(beside)).max()

    rounding = 1e-5
    assert effect({"micro_batch": 1}, {}) < rounding / 3  # this changes the order of the sums, and nothing else
    cases = {key: (value, {}) for key, value in ALONE.items()} | BESIDE
    effects = {key: effect({key: value}, beside) for key, (value, beside) in cases.items()}
    assert {key: size for key, size in effects.items() if size < rounding} == {}


def test_pretraining_defaults_follow_length_and_width():
    def chosen(**given):
        config = load_new_job(resolve(Settings(data="corpus.jsonl", tokenizer="bytes", **given))).config
        return config.batch_size, config.momentum, config.beta1, config.beta2, config.lr

    assert chosen(tokens="1M") == chosen(minutes=3) == chosen(steps=9) == chosen() == (8, 0.85, 0.6, 0.997, 0.008)
    assert chosen(tokens="200M") == chosen(epochs=25_000) == (128, 0.95, 0.9, 0.95, 0.008)
    assert chosen(epochs=25_000, batch_size=3, momentum=0.5, width=512) == (3, 0.5, 0.9, 0.95, 0.0028)


def test_start_step_enters_the_schedule_and_the_data():
    train("whole", lr=1e-9), train(lr=1e-9, start_step=4)
    assert column(key="step")[:2] == [5, 6] and column(key="lr") == column("whole", "lr")[4:]
    assert column() == pytest.approx(column("whole")[4:], abs=1e-5)


def test_micro_batches_follow_their_settings(monkeypatch):
    from homespun.backends.torch import decoder_pass

    block, calls = decoder_pass.block, []
    monkeypatch.setattr(decoder_pass, "block", lambda x, *more, **rest: calls.append(len(x)) or block(x, *more, **rest))
    train("whole", micro_batch=4, recompute="off")
    whole = calls.count(128)
    calls.clear()
    train("again", micro_batch=4, recompute="on")
    assert calls.count(128) > 1.5 * whole > 0
    calls.clear()
    train(micro_batch=1)
    assert max(calls) == 32


def test_attention_is_computed_in_blocks_of_the_given_size(monkeypatch):
    from homespun.backends.torch import attention

    make_block_mask, sizes = attention.make_block_mask, set()

    def spy(*arguments):
        mask = make_block_mask(*arguments)
        sizes.add(mask.block)
        return mask

    monkeypatch.setattr(attention, "make_block_mask", spy)
    train(steps=1, attention_score="alibi", attention_block=8)
    assert sizes == {8}


def test_special_tokens_in_the_data_are_text_unless_asked():
    write_rows("marked.jsonl", [{"text": "a<|endoftext|>b"}])
    shown = {"data": "marked.jsonl", "tokenizer": "bytes"}
    as_text = homespun.preview(**shown)
    assert "--parse-special-tokens" in str(as_text.reasons)
    assert as_text.tokens - homespun.preview(**shown, parse_special_tokens=True).tokens == len("<|endoftext|>") - 1


def test_samples_are_written_at_each_validation():
    train(sample_prompts="The", eval_every=3)
    samples = column(key="samples")
    assert len(samples) == 2 and samples[-1] == {"The": homespun.generate("run", "The", temperature=0, max_tokens=64)}


def test_the_settings_page_is_current():
    page = runpy.run_path(ROOT / "docs/settings_page.py")["page"]()
    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == page, "Run `make docs`."
