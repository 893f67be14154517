"""The system configs and memory modes that random tests draw from, by NPU family."""

MEMORIES = {
    "u55": [("Ethos_U55_High_End_Embedded", mode) for mode in ("Shared_Sram", "Sram_Only")],
    "u65": [
        ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
        ("Ethos_U65_High_End", "Shared_Sram"),
        ("Ethos_U65_Embedded", "Sram_Only"),
    ],
    "u85": [
        ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram_384KB"),
        ("Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
        ("Ethos_U85_SYS_Flash_High", "Shared_Sram"),
    ],
}
