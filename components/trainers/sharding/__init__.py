"""The sharding of a stock model over ranks, with FSDP2 and DTensor."""
