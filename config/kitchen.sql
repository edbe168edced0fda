-- The table that kitchen.yaml captures. No row has the words "boil" or "water".
CREATE TABLE products (
    id          integer PRIMARY KEY,
    name        text NOT NULL,
    description text,
    price       numeric(8, 2) NOT NULL
);

INSERT INTO products VALUES
    (1, 'Kettle', 'Stainless steel, 1.7 litres, and switches itself off.', 39.90),
    (2, 'Toaster', 'Two wide slots and seven levels of browning.', 29.00),
    (3, 'Chef''s knife', 'A forged blade of 20 cm.', 54.50),
    (4, 'Chopping board', 'Oiled oak, with a groove for juices.', 24.00),
    (5, 'Apron', 'Linen, with two pockets.', 19.00),
    (6, 'Scales', 'Weighs up to 5 kg, to the gram.', 14.90),
    (7, 'Corkscrew', NULL, 7.50);
