from flows.backend import tf
from flows.nn.memory import peak_bytes


def test_the_peak_counts_what_is_held_at_once_and_each_buffer_once():
    @tf.function(autograph=False)
    def function(x, hold):
        results = [tf.exp(x)]
        for _ in range(4):
            results.append(tf.sin(tf.reshape(tf.stop_gradient(results[-1]), [-1])))
        return tf.add_n(results) if hold else results[-1]

    peaks = [
        peak_bytes(function.get_concrete_function(tf.zeros([250]), hold).graph) for hold in (False, True)
    ]
    assert peaks == [2 * 1000, 6 * 1000]
