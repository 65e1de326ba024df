"""A real Ray cluster, to be run in a private network. It takes one order a line: "add RESOURCE" or "kill RESOURCE"."""

import sys
import time

from ray.cluster_utils import Cluster

SMALL = {"object_store_memory": 100 << 20}
HEAD = {"include_dashboard": False, "gcs_server_port": 6379, "ray_client_server_port": 10001}

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "resources": {"board": 1}, **HEAD, **SMALL})
nodes = {}
print("done", flush=True)
for order in sys.stdin:
    verb, resource = order.split()
    if verb == "add":
        nodes[resource] = cluster.add_node(num_cpus=1, resources={resource: 1}, **SMALL)
    else:
        cluster.remove_node(nodes.pop(resource), allow_graceful=False)
        # Ray takes some seconds to notice, and until then the next test would be offered the dead node.
        while sum(node["Alive"] for node in cluster.global_state.node_table()) > 1 + len(nodes):
            time.sleep(0.2)
    print("done", flush=True)
