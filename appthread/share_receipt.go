package appthread

// A record from a share group has no lease. Its receipt holds the number of the
// acquisition in from instead, with the delivery count in the low bits.
const deliveryBits = 16

// ShareReceipt returns the receipt of a record from a share group. deliveries is
// at least 1, and fits the protocol's 16 bits.
func ShareReceipt(acquisition int64, deliveries int) Receipt {
	return Receipt{from: acquisition<<deliveryBits | int64(deliveries)}
}

// Acquisition returns the number that ShareReceipt was given.
func (r *Receipt) Acquisition() int64 { return r.from >> deliveryBits }

// Deliveries returns the count that ShareReceipt was given, or 0 for any other receipt.
func (r *Receipt) Deliveries() int {
	if r.lease != nil {
		return 0
	}
	return int(r.from & (1<<deliveryBits - 1))
}
