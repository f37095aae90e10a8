"""libibverbs and pyverbs, and reliable connections on any RDMA device."""
