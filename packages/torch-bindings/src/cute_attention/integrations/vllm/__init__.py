"""vLLM's attention backend `CUTE`. vLLM finds it by an entry point; there is nothing to call.

selection      which class takes a layer, or why it is left to vLLM
gqa            MHA and GQA layers; `gqa_dcp` has their decode context parallelism, and
               `cache_write` the kernel that fills their cache
mla            latent layers: absorbed in `mla`, with expanded keys in `mla_prefill`
sparse         latent layers over top-k keys; `indexer` has the logits that choose those,
               and `indexer_steps` the whole choice, in the usual steps
queries        a kernel that rotates and rounds those layers' queries
steps          a step's requests on the host, for the latent layers' builders
deepseek_v4    the layers of DeepSeek-V4 and V4.1, which have no backend of ours
start_up       the warm-up, and the log
"""

from cute_attention_plugins import version_problem

if _problem := version_problem("vllm"):
    raise RuntimeError(f"The attention backend CUTE cannot be used. {_problem}")

__all__: list[str] = []
