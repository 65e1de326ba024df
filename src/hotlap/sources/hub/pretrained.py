"""Loading a repository's weights with transformers, from the files that were looked at and no others."""

from typing import Any

from hotlap.errors import InputError
from hotlap.model.signature import quoted
from hotlap.sources.hub.contents import Contents


def load_pretrained(kind: Any, contents: Contents, allow_code: bool, **options: Any) -> tuple[Any, bool]:
    """The model, and whether its pooler was left random. No other part may be."""
    address = contents.repository.address
    # Either would have transformers open other files.
    if steering := sorted({"transformers_weights", "gguf_file"} & contents.config.keys()):
        raise InputError(f"{address} sets {steering[0]} in its config.json, which hotlap does not follow.")
    if "adapter_config.json" in contents.repository.names:
        raise InputError(f"{address} holds an adapter. Merge it into its model, and save that.")
    model, loading = kind.from_pretrained(
        contents.repository.folder,
        local_files_only=True,
        trust_remote_code=contents.runs_code and allow_code,
        use_safetensors=not contents.is_pickled,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # to name them below
        **options,
    )
    unset = {*loading["missing_keys"], *(entry[0] for entry in loading["mismatched_keys"])}
    of_the_pooler = {key for key in unset if key.startswith("pooler.")} if model.base_model is model else set()
    # The second is read only in training.
    if random := sorted(key for key in unset - of_the_pooler if not key.endswith("masked_spec_embed")):
        raise partly_random(contents, type(model).__name__, random)
    return model, bool(of_the_pooler)


def partly_random(contents: Contents, architecture: str, names: list[str]) -> InputError:
    return InputError(
        f"The weights of {contents.repository.address} do not fill a {architecture}, which would leave "
        f"{quoted(names)} random. Check its config.json, or train the model first."
    )
