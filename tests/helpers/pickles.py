"""Writes what torch.save does, without torch."""

import pickle
import zipfile
from collections import namedtuple

import numpy as np

Global = namedtuple("Global", "name")
Call = namedtuple("Call", "name arguments")
STORAGES = {"bfloat16": "BFloat16Storage", "float32": "FloatStorage", "int8": "CharStorage"}


def subclass(name, **state):
    arguments = [Global("torch._utils._rebuild_wrapper_subclass"), Global(f"torchao.quantization.{name}"), [], state]
    return Call("torch._tensor._rebuild_from_type_v2", arguments)


def save(entries, path):
    storages = []

    def dump(value):
        if isinstance(value, np.ndarray):
            kind = Global(f"torch.{STORAGES[value.dtype.name]}")
            reference = dump(["storage", kind, str(len(storages)), "cpu", value.size]) + pickle.BINPERSID
            storages.append(value.tobytes("A"))
            strides = [stride // value.itemsize for stride in value.strides]
            return dump(Call("torch._utils._rebuild_tensor_v2", [reference, 0, list(value.shape), strides, False]))
        match value:
            case bytes():
                return value
            case Global(name):
                return pickle.GLOBAL + "\n".join([*name.rsplit(".", 1), ""]).encode()
            case Call(name, arguments):
                return dump(Global(name)) + dump(arguments) + pickle.REDUCE
            case list():
                return pickle.MARK + b"".join(map(dump, value)) + pickle.TUPLE
            case dict():
                pairs = b"".join(dump(key) + dump(item) for key, item in value.items())
                return pickle.EMPTY_DICT + pickle.MARK + pairs + pickle.SETITEMS
        return pickle.dumps(value, 2)[2:-1]

    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", dump(entries) + pickle.STOP)
        for key, data in enumerate(storages):
            archive.writestr(f"model/data/{key}", data)
