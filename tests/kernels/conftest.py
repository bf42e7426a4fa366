import pytest

from pipeline_data._native import kernels


@pytest.fixture(params=kernels.INSTRUCTION_SETS)
def instruction_set(request):
    kernels.use_instruction_set(request.param)
    yield request.param
    kernels.use_instruction_set(kernels.INSTRUCTION_SETS[-1])
