"""`fedge bench --end-to-end`: a real server and broker under the load of thousands of devices."""
