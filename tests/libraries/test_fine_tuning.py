"""Fine-tuning with TRL and LoRA, which asks for GPU kernels, alone and under accelerate's FSDP."""

from ..support import FORK_ONLY

SFT = """
import os
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

words = ["<pad>", "<eos>", *map(str, range(62))]
plain = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>"))
plain.pre_tokenizer = pre_tokenizers.Whitespace()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<pad>", eos_token="<eos>")
rows = Dataset.from_dict({"text": [f"{n % 60} {n // 60} 1 2 3" for n in range(512)]})
config = LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
if __name__ == "__main__":
    model = AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2")
    settings = SFTConfig("out", num_train_epochs=3, report_to="none", use_liger_kernel=True, per_device_train_batch_size=4)
    trainer = SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer, peft_config=LoraConfig(task_type="CAUSAL_LM"))
    trainer.train()
    assert trainer.is_fsdp_enabled == ("RANK" in os.environ) and trainer.accelerator.mixed_precision == "bf16"
    trainer.save_model("out/final")
"""
FSDP = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29511
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_reshard_after_forward: true
"""
QUICK = (*FORK_ONLY, "--workers", "0", "--steps", "2", "--offline")


def test_it_passes_unaided(job):
    job.write("train.py", SFT)
    job.run("rehearse", *QUICK, "train.py").assert_passes()


def test_accelerates_default_configuration_is_rehearsed(job):
    job.write("train.py", SFT)
    job.write("hub/accelerate/default_config.yaml", FSDP)
    job.environment["HF_HOME"] = str(job.folder / "hub")
    result = job.run("rehearse", *QUICK, "--", "accelerate", "launch", "train.py")
    result.assert_passes()
    assert result.report["run"]["real size"].startswith("ranks 0, 15 of 16 ran")
