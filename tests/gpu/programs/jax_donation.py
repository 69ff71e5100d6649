"""A JAX learner donates the parameters that it has just sent, published or stored."""

import jax
import tensorhop

step = jax.jit(lambda parameters: parameters + 1, donate_argnums=0)
queue, latest, store = tensorhop.Queue(), tensorhop.Latest(), tensorhop.Store()
parameters = step(jax.numpy.zeros(1 << 22))
for number in range(1, 6):
    queue.put(parameters)
    latest.publish(parameters)
    store["parameters"] = parameters
    sent, parameters = parameters, step(parameters).block_until_ready()
    assert sent.is_deleted(), "it was not donated"
    for got in queue.get(), latest.get()[1], store["parameters"]:
        assert float(got.min()) == float(got.max()) == number
