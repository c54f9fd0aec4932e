"""`moego bench` under torchrun: checks and times dispatch and combine between real ranks."""
