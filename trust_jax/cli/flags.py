"""Turns a class of options into absl flags, and the parsed flags back into options."""

import dataclasses
import sys

from absl import flags

from trust_jax.options import Options


def define(kind: type[Options], values: flags.FlagValues = flags.FLAGS) -> None:
    """Defines a flag for each option. The options check the values themselves."""
    for field in dataclasses.fields(kind):
        text = field.metadata["help"]
        text = text() if callable(text) else text
        is_switch = field.metadata["parse"] is bool
        if field.default and not is_switch:
            text += f" Default: {field.default}."
        define_flag = flags.DEFINE_bool if is_switch else flags.DEFINE_string
        # argparse_flags lists only the main module's flags in --help.
        define_flag(field.name, None, text, flag_values=values, module_name=sys.argv[0])


def parsed[Chosen: Options](kind: type[Chosen], values: flags.FlagValues = flags.FLAGS) -> Chosen:
    """Returns the options that the flags of `define` ask for."""
    return kind(**{field.name: values[field.name].value for field in dataclasses.fields(kind)})
