from concurrent.futures import ThreadPoolExecutor

from antiphon_engine.onnx_kit.cpu_priority import CpuPriorityGate


def test_way_is_given_until_the_holder_is_done_or_the_time_is_up():
    way = CpuPriorityGate()
    assert way.give(600) == 0
    with ThreadPoolExecutor(1) as pool:
        with way.taken():
            giving = pool.submit(way.give, 600)
            assert way.give(0.02) >= 0.02
            assert not giving.done()
        giving.result(timeout=60)
