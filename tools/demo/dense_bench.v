// Checks a dense layer and its threshold unit against the hex vectors of `lowbit run --dump`.
// The parameters are the shapes and the `word_bits` of index.json; the files are plus arguments.

// One output channel: unsigned inputs times signed weights, a product each clock cycle.
module neuron #(
    parameter INPUT_BITS = 4, WEIGHT_BITS = 4, SUM_BITS = 16, THRESHOLD_BITS = 16, STEPS = 15
) (
    input clock,
    input first,
    input last,
    input [INPUT_BITS-1:0] x,
    input signed [WEIGHT_BITS-1:0] weight,
    input [STEPS*THRESHOLD_BITS-1:0] thresholds,
    output reg signed [SUM_BITS-1:0] sum,
    output reg [$clog2(STEPS+1)-1:0] code
);
  integer i;

  always @(posedge clock) sum <= (first ? 0 : sum) + $signed({1'b0, x}) * weight;

  always @(negedge clock) if (last) begin
    code = 0;
    for (i = 0; i < STEPS; i = i + 1)
      code = code + (sum >= $signed(thresholds[i*THRESHOLD_BITS+:THRESHOLD_BITS]));
  end
endmodule

module bench;
  parameter ROWS = 8, INPUTS = 784, OUTPUTS = 32, STEPS = 15;
  parameter INPUT_BITS = 4, WEIGHT_BITS = 4, SUM_BITS = 16, THRESHOLD_BITS = SUM_BITS;
  localparam CODE_BITS = $clog2(STEPS + 1);

  reg [INPUT_BITS-1:0] inputs[0:ROWS*INPUTS-1];
  reg [WEIGHT_BITS-1:0] weights[0:INPUTS*OUTPUTS-1];
  reg [THRESHOLD_BITS-1:0] thresholds[0:OUTPUTS*STEPS-1];
  reg [SUM_BITS-1:0] sums[0:ROWS*OUTPUTS-1];
  reg [CODE_BITS-1:0] codes[0:ROWS*OUTPUTS-1];

  reg clock = 0, first, last;
  reg [INPUT_BITS-1:0] x;
  reg [WEIGHT_BITS-1:0] weight;
  reg [STEPS*THRESHOLD_BITS-1:0] row_of_thresholds;
  wire [SUM_BITS-1:0] sum;
  wire [CODE_BITS-1:0] code;
  neuron #(INPUT_BITS, WEIGHT_BITS, SUM_BITS, THRESHOLD_BITS, STEPS)
      unit (clock, first, last, x, weight, row_of_thresholds, sum, code);

  string layer, table_file;
  integer row, channel, k, mismatches = 0;

  initial begin
    if (!$value$plusargs("layer=%s", layer) || !$value$plusargs("thresholds=%s", table_file))
      $fatal(1, "give +layer=DIR/000_NAME and +thresholds=FILE.hex");
    $readmemh({layer, ".input.hex"}, inputs);
    $readmemh({layer, ".weights.hex"}, weights);
    $readmemh({layer, ".accumulator.hex"}, sums);
    $readmemh({layer, ".output.hex"}, codes);
    $readmemh(table_file, thresholds);
    for (channel = 0; channel < OUTPUTS; channel = channel + 1) begin
      for (k = 0; k < STEPS; k = k + 1)
        row_of_thresholds[k*THRESHOLD_BITS+:THRESHOLD_BITS] = thresholds[channel*STEPS+k];
      for (row = 0; row < ROWS; row = row + 1) begin
        for (k = 0; k < INPUTS; k = k + 1) begin
          first = k == 0;
          last = k == INPUTS - 1;
          x = inputs[row*INPUTS+k];
          weight = weights[k*OUTPUTS+channel];
          #1 clock = 1;
          #1 clock = 0;
          #1;
        end
        // A word that was not read is x, and then so is the comparison.
        if ((sum == sums[row*OUTPUTS+channel] && code == codes[row*OUTPUTS+channel]) !== 1'b1)
          mismatches = mismatches + 1;
      end
    end
    $display("%0d sums and codes, %0d mismatches", ROWS * OUTPUTS, mismatches);
    if (mismatches != 0) $fatal(1, "the design differs from the vectors");
  end
endmodule
