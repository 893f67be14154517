/* Corstone-300, at its secure addresses. QEMU's mps3-an547 has all of this, and more SRAM. */
MEMORY
{
  CODE (rx) : ORIGIN = 0x10000000, LENGTH = 512K /* ITCM */
  DATA (rw) : ORIGIN = 0x30000000, LENGTH = 512K /* DTCM */
  SRAM (rw) : ORIGIN = 0x31000000, LENGTH = 2M
  DDR  (rw) : ORIGIN = 0x70000000, LENGTH = 256M
}
